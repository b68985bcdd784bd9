"""What a benchmark measured."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphrewrite.display import Block, Result, Table, counted
from graphrewrite.measure.units import describe_call, rounded

FIGURES = {
    "load_seconds": "Load",
    "first_answer_seconds": "Load and first answer",
    "latency_seconds": "Steady latency",
    "peak_memory_bytes": "Peak memory",
}


@dataclass(frozen=True, kw_only=True)
class Samples:
    """One model's figures: the latency of each turn, and the others of each round."""

    load_seconds: list[float] = field(default_factory=list)
    first_answer_seconds: list[float] = field(default_factory=list)
    latency_seconds: list[float] = field(default_factory=list)
    peak_memory_bytes: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, repr=False)
class Benchmark(Result):
    """The load time, latency and memory of one model, or of two side by side."""

    signature: str | None
    input_shapes: Mapping[str, tuple[int, ...]]
    rounds: int
    a: Samples
    b: Samples | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "signature": self.signature,
            "input_shapes": {name: list(shape) for name, shape in self.input_shapes.items()},
            "rounds": self.rounds,
            "figures": {
                figure: {name: _summary(values) for name, values in self._series(figure).items()}
                for figure in FIGURES
            },
            "notes": list(self.notes),
        }

    def _blocks(self) -> Iterator[Block]:
        yield describe_call(self.signature, self.input_shapes)
        yield Table(
            ["", "A", "B", "A / B"] if self.b else ["", "A"],
            [[title, *self._cells(figure)] for figure, title in FIGURES.items()],
        )
        method = (
            f"Median (lowest to highest) of {counted(self.rounds, 'round')} in fresh processes. "
            "Memory includes TensorFlow itself."
        )
        yield "\n".join([method, *(f"{note}." for note in self.notes)])

    def _series(self, figure: str) -> dict[str, Sequence[float]]:
        ours = getattr(self.a, figure)
        if self.b is None:
            return {"a": ours}
        theirs = getattr(self.b, figure)
        # Samples that were taken side by side share the machine's load, which their ratio cancels.
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        return {"a": ours, "b": theirs, "a_over_b": ratios}

    def _cells(self, figure: str) -> Iterator[str]:
        series = self._series(figure)
        unit = _unit(figure, statistics.median(series["a"]))
        for name, values in series.items():
            size, suffix = (1, "x") if name == "a_over_b" else unit
            median, low, high = (rounded(value / size) for value in _summary(values).values())
            yield f"{median}{suffix} ({low} to {high})"


def _summary(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _unit(figure: str, typical: float) -> tuple[float, str]:
    if figure.endswith("_bytes"):
        return 2**20, " MiB"
    return (1, " s") if typical >= 1 else (1e-3, " ms")
