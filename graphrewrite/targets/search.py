"""Tries the ways to convert a model, until one agrees with it."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from graphrewrite import progress
from graphrewrite.errors import ModelError, PassBug, PassError, UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.pipeline.base import Step
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.targets.attempts import Attempt, attempts
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.preprocessing import DECODERS, Splitter
from graphrewrite.targets.reference import ReferenceModel
from graphrewrite.verification.results import Outcome, Verification

_MAX_SPLITS = 6


class Found(NamedTuple):
    """An attempt, and how its file compares. Without a file there is no verification."""

    attempt: Attempt
    verification: Verification | None

    @property
    def is_final(self) -> bool:
        """Whether another attempt has nothing to mend."""
        return self.verification is not None and self.verification.outcome is not Outcome.DIFFERENT


@dataclass
class Search:
    """The attempts on one entry of a model."""

    converter: Converter
    model: Model
    entry: Entry
    options: Options
    folder: Path
    worker: Worker
    without: Collection[str] = ()
    _refused: list[Attempt] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.reference = ReferenceModel(self.model, self.entry, self.options, folder, self.worker)

    def best(self, *, may_split: bool) -> Found:
        """The whole model if that agrees, else the earliest split that does, else a failure."""
        needed = Scope.of(self.model, [self.entry]).nodes
        must_split = may_split and any(DECODERS.fullmatch(node.op) for node in needed)
        split = self.split() if must_split else None
        if split and split.is_final:
            return split
        whole = self.whole()
        if may_split and not (must_split or whole.is_final):
            split = self.split()
        return split if split and (split.is_final or whole.verification is None) else whole

    def whole(self) -> Found:
        """The first attempt that agrees, else the last that gave a file, else a refusal."""
        found = self._first(self._prepared(self.model, self.entry))
        if found.verification is None:
            self._refused.append(found.attempt)
        # Last comes the converter alone, so that no rewrite can cost a model its conversion. It
        # may also know a recurrent cell as it was exported, which we have left a loop.
        loops = found.attempt.converted.loops
        if found.is_final and not (found.verification and loops):
            return found
        (alone,) = self._attempts(self.model, self.entry, [])
        if alone.converted.obstacles or (found.is_final and alone.converted.loops >= loops):
            return found
        last = self._judged(alone)
        return last if last.verification or (last.is_final and not found.is_final) else found

    def split(self) -> Found | None:
        """Moves the cut back until the rest converts. None if there is no such cut."""
        progress.report("Splitting off the preprocessing")
        found = None
        try:
            splitter = Splitter(self.model, self.entry, self.folder)
            if splitter.is_empty:
                for refused in (each.converted for each in self._refused):
                    splitter.add_obstacles(refused.obstacles, refused.missing_ops)
            if splitter.is_empty and not splitter.add_sparse_ops():
                return None
            for _ in range(_MAX_SPLITS):
                if not splitter.leaves_the_network:
                    break
                front, rest = splitter.split()
                entry = interface_of(rest).entries[DEFAULT_SIGNATURE]
                found = self._first(replace(a, front=front) for a in self._prepared(rest, entry))
                last = found.attempt.converted
                if found.is_final or not (
                    splitter.add_obstacles(last.obstacles, last.missing_ops)
                    or splitter.add_sparse_ops()
                ):
                    break
        except PassBug:
            raise
        except (ModelError, PassError, UsageError):  # The model cannot be cut there.
            pass
        return found

    def entry_of(self, tried: Attempt) -> Entry:
        """The model's entry, with the shapes that an attempt's file takes."""
        if not tried.front:
            return tried.entry
        return _with_one_row(self.entry) if tried.is_pinned else self.entry

    def _prepared(self, model: Model, entry: Entry) -> Iterator[Attempt]:
        for steps in self.converter.pipelines(model, entry):
            yield from self._attempts(model, entry, steps)
        unranked = [key for key, port in entry.inputs.items() if port.shape is None]
        shapes = self.reference.sample_shapes() if unranked and model is self.model else {}
        if ranks := {key: [None] * len(shapes[key]) for key in unranked if key in shapes}:
            steps = next(self.converter.pipelines(model, entry))
            yield from self._attempts(model, entry, [SetInputShapes(shapes=ranks), *steps])

    def _attempts(self, model: Model, entry: Entry, steps: list[Step]) -> Iterator[Attempt]:
        where = (self.options.op_libraries, self.folder, self.worker)
        return attempts(self.converter, model, entry, steps, *where, without=self.without)

    def _first(self, candidates: Iterable[Attempt]) -> Found:
        failures: list[Found] = []
        for found in map(self._judged, candidates):
            if found.is_final:
                return found
            failures.append(found)
        # The first pipeline leaves the fewest obstacles, and a pinned batch may leave fewer still.
        wrong = [each for each in failures if each.verification is not None]
        pinned = [each for each in failures if each.attempt.is_pinned]
        same = [each for each in failures if each.attempt.steps == failures[0].attempt.steps]
        return (wrong or pinned or same)[-1]

    def _judged(self, tried: Attempt) -> Found:
        if tried.converted.obstacles:
            return Found(tried, None)
        progress.report("Comparing the result with the model")
        entry = self.entry_of(tried)
        return Found(tried, self.reference.compare(entry, tried.converted, tried.front))


def _with_one_row(entry: Entry) -> Entry:
    ports = {
        key: replace(port, shape=(port.shape[0] or 1, *port.shape[1:])) if port.shape else port
        for key, port in entry.inputs.items()
    }
    return replace(entry, inputs=ports)
