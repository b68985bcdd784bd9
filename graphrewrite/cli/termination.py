"""Turns the signals that ask a process to end into an exception, so that it cleans up first."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType

# An exception there would be ignored, or leave behind a folder or a process that nothing owns.
_UNINTERRUPTIBLE_MODULES = ("tempfile", "weakref")
_UNINTERRUPTIBLE_FUNCTIONS = ("__del__", "_execute_child")  # The second starts a subprocess.
_RETRY_SECONDS = 0.05


class Terminated(KeyboardInterrupt):
    """Unwinds the stack as Ctrl-C does."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number  # As a shell reports a process that the signal ended.


def raise_on_termination() -> None:
    """Handles SIGTERM and SIGHUP, unless they are ignored, as under `nohup`."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)


def _terminate(number: int, frame: FrameType | None) -> None:
    if isinstance(sys.exc_info()[1], Terminated):
        return
    if all(_is_interruptible(each) for each, _ in traceback.walk_stack(frame)):
        raise Terminated(number)
    retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
    retry.daemon = True
    retry.start()


def _is_interruptible(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") not in _UNINTERRUPTIBLE_MODULES
        and frame.f_code.co_name not in _UNINTERRUPTIBLE_FUNCTIONS
    )
