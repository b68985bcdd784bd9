"""Calls TensorFlow in a forked process, where a failed CHECK costs one call and not the run.

A fork shares the TensorFlow that is already loaded, so it starts in milliseconds and takes little
memory. It has none of the parent's threads: what it runs must not wait for an existing thread pool.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from graphrewrite.errors import EditError
from graphrewrite.runtime import registry, tf_import
from graphrewrite.runtime.channel import Channel, Exited, TimedOut, is_readable, send

_T = TypeVar("_T")

_MAX_CALL_SECONDS = 600.0
_MAX_IDLE_SECONDS = 20.0  # A fork keeps alive the memory that its parent has freed since.


class Aborted(EditError):
    """The process ended during a call."""


def call(function: Callable[..., _T], *args: Any, ops: Collection[str]) -> _T:
    """The result of a module-level function that needs the definitions of `ops`.

    Its module's state lasts from call to call, but may be lost at any time.
    """
    global _process
    tf_import.tensorflow()
    if not hasattr(os, "fork"):
        return function(*args)
    with _lock:
        while True:
            try:
                if _process and not _process.knows(ops):  # An op library was loaded since.
                    _process.channel.close()
                    _process = None
                _process = _process or _Fork()
                has_failed, result = _process.channel.exchange((function, args), _MAX_CALL_SECONDS)
                break
            except BaseException as error:  # After an interrupt too, a reply may be on its way.
                if _process:
                    _process.channel.close()
                    _process = None
                if isinstance(error, TimedOut):
                    limit = f"{_MAX_CALL_SECONDS:g} s"
                    raise Aborted(f"TensorFlow did not finish it in {limit}") from None
                if not isinstance(error, Exited):
                    raise
                if error.status:  # With 0, it had ended before the call, for lack of work.
                    raise Aborted(f"TensorFlow crashes on it {error}") from None
    if has_failed:
        raise result
    return result


class _Fork:
    def __init__(self) -> None:
        self._known_ops: set[str] = set()
        self._status: int | None = None
        log = tempfile.TemporaryFile()  # noqa: SIM115
        (requests, to_child), (from_child, replies) = _pipe(), _pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It is about the threads.
            self._pid = os.fork()
        if not self._pid:
            _serve(requests, replies, log.fileno())
        os.close(requests)
        os.close(replies)
        self.channel = Channel(self, os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb"), log)

    def knows(self, ops: Collection[str]) -> bool:
        unasked = [op for op in ops if op not in self._known_ops]
        self._known_ops.update(unasked)
        if not unasked:
            return True
        _, registered = self.channel.exchange((_registered, (unasked,)), _MAX_CALL_SECONDS)
        return registered == _registered(unasked)

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            try:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            except ChildProcessError:  # Where SIGCHLD is ignored, the status is lost.
                self._status = 1
        return self._status


def _pipe() -> tuple[int, int]:
    import fcntl  # Only where there is a fork.

    reading, writing = os.pipe()
    with contextlib.suppress(AttributeError, OSError):  # Weights pass faster in larger pieces.
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 2**20)
    return reading, writing


def _serve(requests_fd: int, replies_fd: int, log_fd: int) -> NoReturn:
    """The child: answers until its parent goes away or falls silent."""
    status = 1
    try:
        _detach(log_fd, keeping=sorted((requests_fd, replies_fd)))
        requests, replies = os.fdopen(requests_fd, "rb"), os.fdopen(replies_fd, "wb")
        while is_readable(requests, _MAX_IDLE_SECONDS) and requests.peek(1):
            send(_answer(*pickle.load(requests)), replies)
        status = 0
    finally:
        os._exit(status)


def _detach(log_fd: int, keeping: list[int]) -> None:
    """Lets go of the parent's files, handlers and finalizers."""
    import resource  # Only where there is a fork.

    gc.freeze()
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    for standard in (1, 2):
        os.dup2(log_fd, standard)
    for low, high in zip([2, *keeping], [*keeping, os.sysconf("SC_OPEN_MAX")], strict=True):
        os.closerange(low + 1, high)


def _answer(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return False, function(*args)
    except Exception as error:
        return True, error


def _registered(ops: list[str]) -> list[str]:
    return [op for op in ops if registry.find_op(op)]


def _forget_process() -> None:
    """Another fork of the parent must not talk to the parent's child."""
    global _process, _lock
    _process, _lock = None, threading.Lock()


_process: _Fork | None = None
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_process)
