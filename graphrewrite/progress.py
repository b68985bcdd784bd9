"""Says what long work is doing. The command line shows it; a program can listen to the logger."""

import contextlib
import logging
from collections.abc import Iterator

from graphrewrite import urls

LOGGER = logging.getLogger("graphrewrite.progress")


def report(activity: str) -> None:
    LOGGER.info("%s", urls.redacted(activity))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For work that is repeated so often that its own reports would hide the progress."""
    was_disabled, LOGGER.disabled = LOGGER.disabled, True
    try:
        yield
    finally:
        LOGGER.disabled = was_disabled
