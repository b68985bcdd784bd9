"""What only a terminal gets: colour, folded lines, and signs of progress."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from graphrewrite.cli.common import print_message, print_text
from graphrewrite.escaping import printable
from graphrewrite.progress import LOGGER, report
from graphrewrite.views.words import PAGE_WIDTH, folded

_QUIET_SECONDS = 0.5  # Work that ends sooner shows nothing, and does not pay for importing rich.


def page_width() -> int:
    """The width that running text is filled to."""
    is_terminal = sys.stdout.isatty()
    return min(PAGE_WIDTH, shutil.get_terminal_size().columns) if is_terminal else PAGE_WIDTH


def show(text: str, styles: Mapping[str, str] | None = None) -> None:
    """As `print_text`. A terminal gets long lines folded, and each pattern in its style."""
    if not sys.stdout.isatty():
        print_text(text)
        return
    columns = shutil.get_terminal_size().columns
    lines = [folded(printable(line), columns) for line in text.split("\n")]
    if not styles:
        print_text("\n".join(lines))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for styled in map(Text, lines):
        for pattern, style in styles.items():
            styled.highlight_regex(f"(?s){pattern}", style)
        console.print(styled)


@contextlib.contextmanager
def progress(activity: str, *, is_long: bool = False) -> Iterator[Callable[[str], None]]:
    """Shows what the library reports to be doing, and for how long, until the block ends.

    Where standard error is no terminal, only work that `is_long` is reported, line by line.
    """
    is_terminal = sys.stderr.isatty()
    listener = _Listener(activity, echoes=is_long and not is_terminal)
    with contextlib.ExitStack() as stack:
        LOGGER.addHandler(listener)
        stack.callback(LOGGER.removeHandler, listener)
        stack.callback(LOGGER.setLevel, LOGGER.level)
        stack.callback(setattr, LOGGER, "propagate", LOGGER.propagate)
        LOGGER.setLevel(logging.INFO)
        LOGGER.propagate = False
        if is_terminal:
            finished = threading.Event()
            # A descriptor of its own, because standard error is muted while TensorFlow is imported.
            descriptor = os.dup(sys.stderr.fileno())
            spinner = threading.Thread(
                target=_spin, args=(descriptor, lambda: listener.activity, finished)
            )
            spinner.start()
            stack.callback(spinner.join)
            stack.callback(finished.set)
        yield report


class _Listener(logging.Handler):
    def __init__(self, activity: str, *, echoes: bool) -> None:
        super().__init__()
        self.activity = activity
        self._echoes = echoes

    def emit(self, record: logging.LogRecord) -> None:
        self.activity = record.getMessage()
        if self._echoes:
            print_message(self.activity)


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
