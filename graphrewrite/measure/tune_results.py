"""What the tuner tried, and what it chose."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from graphrewrite.display import Block, Preformatted, Result, Table, format_bytes
from graphrewrite.execution.xla_use import XLA_FLAG
from graphrewrite.measure.floor_search import kept_table
from graphrewrite.measure.units import describe_call, format_seconds, rounded

Outcome: TypeAlias = Literal[
    "measured", "duplicate", "too_slow", "not_verified", "failed", "out_of_time", "below_floor"
]


_INPUT = "(the input)"
_COLUMNS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "Size": ("size_bytes", format_bytes),
    "Cosine": ("cosine", "{:.5f}".format),
    "Top-1": ("top1", "{:.4f}".format),
}


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A pipeline that was considered. One that was measured has figures for each batch size."""

    pipeline: str
    outcome: Outcome
    reason: str = ""
    latency_seconds: tuple[float, ...] = ()
    speedups: tuple[float, ...] = ()  # Over the input, which was timed in turns with it.
    size_bytes: int | None = None
    # Under a floor: on the held-out rows, and the layers that stay in float with their reasons.
    cosine: float | None = None
    top1: float | None = None
    kept: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServerTrial:
    """Settings of TF Serving under which the chosen model was timed."""

    environment: Mapping[str, str]
    flags: tuple[str, ...]
    outcome: Outcome
    reason: str = ""
    latency_seconds: tuple[float, ...] = ()
    speedups: tuple[float, ...] = ()  # Over the input under the default settings.


_Row: TypeAlias = tuple[str, Candidate | ServerTrial, bool]
"""A name, its figures, and whether it was chosen."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    """`pipeline` is the chosen one. It is empty for the input, which is the first candidate.

    `environment` and `flags` are the best settings for TF Serving. `speedups` are those of the
    chosen model under them, over the input under the default settings.

    With `target`, which is `onnx` or `tflite`, a pipeline is the name of a candidate, and there are
    no settings.
    """

    signature: str | None
    batch_sizes: tuple[int, ...]
    pipeline: str
    candidates: tuple[Candidate, ...]
    input_shapes: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    server_trials: tuple[ServerTrial, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    speedups: tuple[float, ...] = ()
    notes: tuple[str, ...] = ()
    output: str | None = None
    target: str | None = None

    def _blocks(self) -> Iterator[Block]:
        pipelines = [(_label(c), c, c.pipeline == self.pipeline) for c in self.candidates]
        winner = next((c for c in self.candidates if c.pipeline == self.pipeline), None)
        settings = [
            (
                _as_words(t).replace(f" {XLA_FLAG}", ""),
                t,
                (t.environment, t.flags) == (self.environment, self.flags),
            )
            for t in self.server_trials
        ]
        if len(set(self.batch_sizes)) < len(self.batch_sizes):
            yield "\n".join(describe_call(self.signature, each) for each in self.input_shapes)
        yield self._table("Candidate" if self.target else "Pipeline", pipelines)
        if winner and winner.kept:
            yield kept_table(winner.kept)
        if settings:
            yield self._table("Settings of the server", settings)
        rows: list[_Row] = [*pipelines, *settings]
        problems = [
            f"{name}: {each.reason}"
            for name, each, _ in rows
            if each.outcome in ("not_verified", "failed")
        ]
        if any(each.outcome == "out_of_time" for _, each, _ in rows):
            problems.append("--seconds gives the tuner more time")
        if lines := [*problems, *self.notes]:
            yield "\n".join(f"{line.removesuffix('.')}." for line in lines)
        choice = (
            f"The fastest {'file' if self.target else 'pipeline'} is {_label(winner)}."
            if self.pipeline and winner
            else "No pipeline was found to be faster than the input, which is left as it is."
        )
        yield choice if self.output is None else f"{choice}\nWrote {self.output}"
        if self.target:
            return
        gains = ", ".join(f"{rounded(speedup)}x" for speedup in self.speedups)
        yield f"The best settings for one request at a time ({gains} in all):"
        yield Preformatted(_as_words(self, "tensorflow_model_server"))

    def _table(self, title: str, rows: Sequence[_Row]) -> Table:
        sizes = [f"Batch {size}" for size in self.batch_sizes]
        columns = {}
        for heading, (key, show) in _COLUMNS.items():
            values = [getattr(each, key, None) for _, each, _ in rows]
            if any(value is not None for value in values):
                columns[heading] = ["" if value is None else show(value) for value in values]
        cells = [
            [name, *(_figures(each) or [""] * len(sizes)), *more, _remark(each, is_chosen)]
            for (name, each, is_chosen), *more in zip(rows, *columns.values(), strict=True)
        ]
        header = [title, *sizes, *columns, ""]
        return Table(header, cells, numeric=range(1, len(header) - 1))


def _label(candidate: Candidate) -> str:
    """The names of kept layers would fill the page."""
    return re.sub(r"keep=\[.*?'\]", "keep=[...]", candidate.pipeline) or _INPUT


def _as_words(settings: Tuning | ServerTrial, *program: str) -> str:
    variables = (f"{name}={value}" for name, value in settings.environment.items())
    return " ".join([*variables, *program, *settings.flags])


def _figures(trial: Candidate | ServerTrial) -> list[str]:
    return [
        f"{format_seconds(seconds)}  {rounded(speedup)}x"
        for seconds, speedup in zip(trial.latency_seconds, trial.speedups, strict=True)
    ]


def _remark(trial: Candidate | ServerTrial, is_chosen: bool) -> str:
    if trial.outcome == "measured":
        return "chosen" if is_chosen else trial.reason
    is_explained = trial.reason and trial.outcome in ("duplicate", "too_slow", "below_floor")
    return trial.reason if is_explained else trial.outcome.replace("_", " ")
