"""What the tuner tried, and what it chose."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphrewrite.display import Block, Result, Table
from graphrewrite.measure.units import format_seconds, rounded

Outcome: TypeAlias = Literal["measured", "duplicate", "not_verified", "failed", "out_of_time"]

_INPUT = "(the input)"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A pipeline that was considered. One that was measured has figures for each batch size."""

    pipeline: str
    outcome: Outcome
    reason: str = ""
    latency_seconds: tuple[float, ...] = ()
    speedups: tuple[float, ...] = ()  # Over the input, which was timed in turns with it.


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    """`pipeline` is the chosen one. It is empty for the input, which is the first candidate."""

    signature: str | None
    batch_sizes: tuple[int, ...]
    pipeline: str
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...] = ()
    output: str | None = None

    def _blocks(self) -> Iterator[Block]:
        sizes = [f"Batch {size}" for size in self.batch_sizes]
        rows = [self._row(candidate) for candidate in self.candidates]
        yield Table(["Pipeline", *sizes, ""], rows, numeric=range(1, len(sizes) + 1))
        problems = [
            f"{each.pipeline}: {each.reason}"
            for each in self.candidates
            if each.outcome in ("not_verified", "failed")
        ]
        if any(each.outcome == "out_of_time" for each in self.candidates):
            problems.append("--seconds gives the tuner more time")
        if lines := [*problems, *self.notes]:
            yield "\n".join(f"{line.removesuffix('.')}." for line in lines)
        choice = (
            f"The fastest pipeline is {self.pipeline}."
            if self.pipeline
            else "No pipeline was found to be faster than the input, which is left as it is."
        )
        yield choice if self.output is None else f"{choice}\nWrote {self.output}"

    def _row(self, candidate: Candidate) -> list[str]:
        figures = [
            f"{format_seconds(seconds)}  {rounded(speedup)}x"
            for seconds, speedup in zip(candidate.latency_seconds, candidate.speedups, strict=True)
        ]
        blanks = [""] * len(self.batch_sizes)
        return [candidate.pipeline or _INPUT, *(figures or blanks), self._remark(candidate)]

    def _remark(self, candidate: Candidate) -> str:
        match candidate.outcome:
            case "measured":
                return "chosen" if candidate.pipeline == self.pipeline else ""
            case "duplicate":
                return candidate.reason
        return candidate.outcome.replace("_", " ")
