"""Says what long work is doing. The command line shows it; a program can listen to the logger."""

import logging

from graphrewrite import urls

LOGGER = logging.getLogger("graphrewrite.progress")


def report(activity: str) -> None:
    LOGGER.info("%s", urls.redacted(activity))
