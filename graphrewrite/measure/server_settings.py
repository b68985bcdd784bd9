"""The settings of TF Serving that change a model's speed, and a worker process that has them."""

import contextvars
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from graphrewrite.runtime.worker.process import Worker

_T = TypeVar("_T")

_IN_CALLER = -1  # As a number of inter-op threads: a request runs on the thread that received it.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A count of 0 leaves the threads to TensorFlow.

    TF_ONEDNN_ASSUME_FROZEN_WEIGHTS is no setting, since it gives wrong answers.
    """

    onednn: bool
    intra_op_threads: int = 0
    inter_op_threads: int = 0

    def __str__(self) -> str:
        return " ".join([f"oneDNN {'on' if self.onednn else 'off'}", *self.flags])

    @property
    def environment(self) -> dict[str, str]:
        return {"TF_ENABLE_ONEDNN_OPTS": str(int(self.onednn))}

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(f"--tensorflow_{k}_op_parallelism={n}" for k, n in self.threads.items())

    @property
    def threads(self) -> dict[str, int]:
        counts = {"intra": self.intra_op_threads, "inter": self.inter_op_threads}
        return {kind: count for kind, count in counts.items() if count}


def variations(best: Settings) -> Iterator[Settings]:
    """The settings that differ from the best so far in oneDNN or in the threads."""
    yield replace(best, onednn=not best.onednn)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    # The server passes a negative count on only beside a positive one.
    for intra, inter in ((1, _IN_CALLER), (cores, _IN_CALLER), (cores // 2, 0), (1, 0)):
        if intra:
            yield replace(best, intra_op_threads=intra, inter_op_threads=inter)


class ServerWorker(Worker):
    """TensorFlow reads these settings once, so each combination needs a process of its own."""

    def __init__(self, settings: Settings) -> None:
        threads = {f"TF_NUM_{k.upper()}OP_THREADS": str(n) for k, n in settings.threads.items()}
        super().__init__(settings.environment | threads)

    def run_as_shared(self, work: Callable[[], _T]) -> _T:
        """Calls `work`, for which this is the `shared_worker`, and ends the process."""

        def within() -> _T:
            with self:
                return work()

        return contextvars.copy_context().run(within)
