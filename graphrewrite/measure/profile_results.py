"""What a profile found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.display import Advice, AdviceList, Block, Result, Table, counted
from graphrewrite.measure.units import describe_call, format_seconds
from graphrewrite.runtime.worker.profiling import NodeRun

_LISTED = 12


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The time that one call spends in the kernels of an op type or a name scope."""

    name: str
    seconds: float
    kernels: int


@dataclass(frozen=True, kw_only=True)
class Waste:
    """Work that a call need not do, and the pass of `serve` that removes it."""

    description: str
    pass_name: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Result):
    """Where the time of one call goes. `ops` and `scopes` have the costliest first."""

    signature: str | None
    input_shapes: Mapping[str, tuple[int, ...]]
    latency_seconds: float
    kernels: int
    share_between_kernels: float
    ops: tuple[Cost, ...]
    scopes: tuple[Cost, ...]
    waste: tuple[Waste, ...] = ()
    advice: tuple[Advice, ...] = ()
    notes: tuple[str, ...] = ()
    _timeline: Sequence[NodeRun] = ()

    def to_trace(self) -> dict[str, Any]:
        """One traced call in the Trace Event format, which Perfetto opens."""
        origin = min((run.start for run in self._timeline), default=0)
        events = [
            {
                "ph": "X",
                "name": run.op,
                "ts": (run.start - origin) / 1e3,
                "dur": (run.end - run.start) / 1e3,
                "pid": 1,
                "tid": track,
                "args": {"node": run.name, "device": run.device},
            }
            for run, track in zip(self._timeline, _tracks(self._timeline), strict=True)
        ]
        title = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "Kernels"}}
        return {"traceEvents": [title, *events], "displayTimeUnit": "ns"}

    def _blocks(self) -> Iterator[Block]:
        yield (
            f"{describe_call(self.signature, self.input_shapes)}\n"
            f"A call takes {format_seconds(self.latency_seconds)} and runs "
            f"{counted(self.kernels, 'kernel')}. "
            f"{self.share_between_kernels:.0%} of that time is spent between kernels."
        )
        if self.ops:
            yield _table("Op", self.ops)
            yield _table("Name scope", self.scopes)
        if self.waste:
            rows = [[each.description, each.pass_name] for each in self.waste]
            yield Table(["Wasted work", "Removed by"], rows)
        if self.notes:
            yield "\n".join(f"{note}." for note in self.notes)
        if self.advice:
            yield AdviceList("What would help:", self.advice)


def _table(title: str, costs: Sequence[Cost]) -> Table:
    total = sum(cost.seconds for cost in costs) or 1
    shown = list(costs)
    if len(costs) > _LISTED + 1:
        rest = costs[_LISTED:]
        seconds, kernels = sum(c.seconds for c in rest), sum(c.kernels for c in rest)
        shown[_LISTED:] = [Cost(name=f"({len(rest):,} more)", seconds=seconds, kernels=kernels)]
    rows = [
        [
            c.name or "(none)",
            format_seconds(c.seconds),
            f"{c.seconds / total:.1%}",
            f"{c.kernels:,}",
        ]
        for c in shown
    ]
    return Table([title, "Time", "Share", "Kernels"], rows, numeric=(1, 2, 3))


def _tracks(timeline: Sequence[NodeRun]) -> Iterator[int]:
    """The lowest free track for each kernel. TensorFlow does not record which thread ran it."""
    ends: list[int] = []
    for run in timeline:
        track = next((i for i, end in enumerate(ends) if end <= run.start), len(ends))
        ends[track : track + 1] = [run.end]
        yield track + 1
