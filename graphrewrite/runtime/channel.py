"""Requests to a child process, where a crash or a hang becomes an exception.

`isolation` forks its child and `worker` spawns one. Both talk to it through a `Channel`.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
from dataclasses import dataclass
from typing import IO, Any, Protocol


class Process(Protocol):
    """The part of `subprocess.Popen` that a channel needs."""

    def kill(self) -> None: ...

    def wait(self) -> int: ...


class TimedOut(Exception):
    """The child did not reply in time."""


class Exited(Exception):
    """The child ended without a reply. The message is the cause, with its last log line."""

    def __init__(self, status: int, log: str) -> None:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        lines = log.strip().splitlines()
        fatal = [line.partition("] ")[2] for line in lines if "] " in line and _is_fatal(line)]
        last_line = f": {(fatal or lines)[-1].strip()[:300]}" if lines else ""
        super().__init__(f"({cause}){last_line}")
        self.status = status


@dataclass(frozen=True)
class Channel:
    """The parent's ends of the pipes to a child, and the file that the child logs to."""

    process: Process
    requests: IO[bytes]
    replies: IO[bytes]
    log: IO[bytes]

    def exchange(self, request: object, seconds: float | None = None) -> Any:
        """The child's reply. After `TimedOut` or `Exited`, the channel has to be closed."""
        logged = os.fstat(self.log.fileno()).st_size
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            send(request, self.requests)
            if seconds and not is_readable(self.replies, seconds):
                raise TimedOut
            return pickle.load(self.replies)
        status = self.process.wait()
        self.log.seek(logged)
        raise Exited(status, self.log.read().decode(errors="replace"))

    def close(self) -> None:
        """Ends the child."""
        self.process.kill()
        self.process.wait()
        for stream in (self.requests, self.replies, self.log):
            with contextlib.suppress(OSError):
                stream.close()


def send(message: object, stream: IO[bytes]) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def is_readable(stream: IO[bytes], seconds: float) -> bool:
    """Waits at most that long for data, or for the other end to close."""
    poll = select.poll()
    poll.register(stream, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _is_fatal(log_line: str) -> bool:
    return log_line.startswith("F") or ": F " in log_line
