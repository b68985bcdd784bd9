"""What only a terminal gets: colour, and signs of progress. A pipe gets neither."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from graphrewrite.cli.common import print_text
from graphrewrite.escaping import printable

_QUIET_SECONDS = 0.5  # Work that ends sooner shows nothing, and does not pay for importing rich.


def print_styled(text: str, styles: Mapping[str, str]) -> None:
    """As `print_text`. On a terminal, what matches a pattern of `styles` gets its style."""
    if not sys.stdout.isatty():
        print_text(text)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for line in text.split("\n"):
        styled = Text(printable(line))
        for pattern, style in styles.items():
            styled.highlight_regex(pattern, style)
        console.print(styled)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Shows what is going on, and for how long, until the block ends. Call the result with news."""

    def say(news: str) -> None:
        nonlocal activity
        activity = news

    if not sys.stderr.isatty():
        yield say
        return
    finished = threading.Event()
    # A descriptor of its own, because standard error is muted while TensorFlow is imported.
    descriptor = os.dup(sys.stderr.fileno())
    spinner = threading.Thread(target=_spin, args=(descriptor, lambda: activity, finished))
    spinner.start()
    try:
        yield say
    finally:
        finished.set()
        spinner.join()


def _spin(descriptor: int, activity: Callable[[], str], finished: threading.Event) -> None:
    with open(descriptor, "w", encoding=sys.stderr.encoding, errors="replace") as stream:
        if finished.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        console = Console(file=stream)
        with Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=console,
            disable=not console.is_interactive,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task(printable(activity()))
            while not finished.wait(0.1):
                display.update(task, description=printable(activity()), refresh=True)
