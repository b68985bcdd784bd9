"""What the tuner tried, and what it chose."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from graphrewrite.display import Block, Preformatted, Result, Table
from graphrewrite.execution.xla_use import XLA_FLAG
from graphrewrite.measure.units import describe_call, format_seconds, rounded

Outcome: TypeAlias = Literal[
    "measured", "duplicate", "too_slow", "not_verified", "failed", "out_of_time"
]


_INPUT = "(the input)"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A pipeline that was considered. One that was measured has figures for each batch size."""

    pipeline: str
    outcome: Outcome
    reason: str = ""
    latency_seconds: tuple[float, ...] = ()
    speedups: tuple[float, ...] = ()  # Over the input, which was timed in turns with it.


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

    def _blocks(self) -> Iterator[Block]:
        pipelines = [
            (c.pipeline or _INPUT, c, c.pipeline == self.pipeline) for c in self.candidates
        ]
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
        yield self._table("Pipeline", pipelines)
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
            f"The fastest pipeline is {self.pipeline}."
            if self.pipeline
            else "No pipeline was found to be faster than the input, which is left as it is."
        )
        yield choice if self.output is None else f"{choice}\nWrote {self.output}"
        gains = ", ".join(f"{rounded(speedup)}x" for speedup in self.speedups)
        yield f"The best settings for one request at a time ({gains} in all):"
        yield Preformatted(_as_words(self, "tensorflow_model_server"))

    def _table(self, title: str, rows: Sequence[_Row]) -> Table:
        sizes = [f"Batch {size}" for size in self.batch_sizes]
        cells = [
            [name, *(_figures(each) or [""] * len(sizes)), _remark(each, is_chosen)]
            for name, each, is_chosen in rows
        ]
        return Table([title, *sizes, ""], cells, numeric=range(1, len(sizes) + 1))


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
    is_explained = trial.outcome in ("duplicate", "too_slow")
    return trial.reason if is_explained else trial.outcome.replace("_", " ")
