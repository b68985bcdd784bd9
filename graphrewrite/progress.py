"""Says what long work is doing. The command line shows it; a program can listen to the logger."""

import logging

LOGGER = logging.getLogger("graphrewrite.progress")


def report(activity: str) -> None:
    LOGGER.info("%s", activity)
