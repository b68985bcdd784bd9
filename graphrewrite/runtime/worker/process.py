"""A child process that runs models, so that a crash or hang in TensorFlow becomes an exception."""

import contextlib
import contextvars
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from graphrewrite.errors import UsageError
from graphrewrite.runtime import tf_import
from graphrewrite.runtime.channel import Channel, Exited, send
from graphrewrite.runtime.worker.messages import Crashed, Killed, Rejected, Stopped
from graphrewrite.runtime.worker.sessions import Host, as_rejection

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Importing TensorFlow is not the model's time, so it has a limit of its own.
_START_SECONDS = 600.0
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"

_shared: contextvars.ContextVar["Worker | None"] = contextvars.ContextVar("worker", default=None)


def shared_worker() -> "Worker":
    """A worker for a `with` block. Nested blocks get the same one, and import TensorFlow once."""
    return _shared.get() or Worker()


class Worker:
    """Starts its process at the first request, and again after losing it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self.timeout = _START_SECONDS
        self.activity = ""  # What the requests are for, to say if the process is lost.
        self._op_libraries: list[str] = []
        self._child: _Child | None = None
        self._open_blocks = 0

    # Not a generator, which would run its cleanup during shutdown if a block is never left.
    def __enter__(self) -> "Worker":
        self._open_blocks += 1
        _shared.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_blocks -= 1
        if not self._open_blocks:
            _shared.set(None)
            self.close()

    def configure(
        self, op_libraries: Iterable[str | os.PathLike[str]], *, timeout: float = _START_SECONDS
    ) -> None:
        """Begins a new job. The libraries are loaded before its first request."""
        self._op_libraries = [os.path.abspath(path) for path in op_libraries]
        self.timeout, self.activity = timeout, ""

    @property
    def is_running(self) -> bool:
        """Whether it has a process at present."""
        return self._child is not None

    def ask(
        self, method: Callable[Concatenate[Host, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Calls a method of the process's `Host`, for at most `timeout` seconds."""
        try:
            if self._child is None:
                self._child = _Child(self._environment)
                self._child.exchange((Host.unload, (), {}), _START_SECONDS)
            for path in self._op_libraries:
                self._child.load_op_library(path)
            reply = self._child.exchange((method, args, kwargs), self.timeout)
        except (Crashed, Stopped) as error:
            self.close()
            raise type(error)(
                f"{error}, while {self.activity}" if self.activity else error
            ) from None
        except BaseException:  # After an interrupt too, the next reply would be the wrong one.
            self.close()
            raise
        if isinstance(reply, Rejected):
            raise reply
        return reply

    def release(self) -> None:
        """Frees the memory of the loaded model."""
        with contextlib.suppress(Crashed, Stopped):
            if self.is_running:
                self.ask(Host.unload)

    def close(self) -> None:
        """Ends the process, and removes its temporary files."""
        if self._child is not None:
            self._child.close()
            self._child = None


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        tf_import.check_not_withheld()
        self._op_libraries: set[str] = set()
        log = tempfile.TemporaryFile()  # noqa: SIM115
        # The process is killed in the end, so it cannot remove what TensorFlow leaves there.
        self._scratch = tempfile.TemporaryDirectory(
            prefix="graphrewrite-", ignore_cleanup_errors=True
        )
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **environment, "TMPDIR": self._scratch.name},
        )
        assert process.stdin and process.stdout
        self._channel = Channel(process, process.stdin, process.stdout, log)

    def load_op_library(self, path: str) -> None:
        if path not in self._op_libraries:
            if error := self.exchange((Host.load_op_library, (path,), {}), _START_SECONDS):
                raise UsageError(str(error))
            self._op_libraries.add(path)

    def exchange(self, request: object, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        # A timer, since Windows cannot poll a pipe. As a daemon, it cannot delay the exit.
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._channel.process.kill)
        timer.daemon = True
        try:
            timer.start()
            return self._channel.exchange(request)
        except Exited as error:
            if time.monotonic() >= deadline:
                limit = f"the time limit of {seconds:g} s"
                raise Stopped(f"TensorFlow did not finish within {limit}") from None
            if error.status == -9:
                raise Killed("TensorFlow was killed, as happens when memory runs out") from None
            raise Crashed(f"TensorFlow crashed {error}") from None
        finally:
            timer.cancel()

    def close(self) -> None:
        self._channel.close()
        self._scratch.cleanup()


def serve() -> None:
    """The worker process: answers requests until its parent goes away."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a model prints must stay out of the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    tf_import.silence()
    host = Host()
    while True:
        try:
            method, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            reply = method(host, *args, **kwargs)
        except Exception as error:  # The loaders raise nearly every type.
            reply = as_rejection(error)
        send(reply, replies)


def _exit_with_parent(parent: int) -> None:
    # A model that hangs never gets to see that the requests have ended.
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
