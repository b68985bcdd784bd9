"""Searches for calls at the edges of what a model accepts, where a rewrite most often goes wrong.

The graph says which values and sizes are worth a call. One is kept only if A gives a proper answer.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from graphrewrite.execution.inputs.domains import Domain, Image
from graphrewrite.execution.inputs.recipes import InputRecipe, Inputs, ShapeChoice
from graphrewrite.execution.inputs.sampling import Distribution, Planted
from graphrewrite.execution.planning.input_search import InputSearch, Trial
from graphrewrite.execution.tolerance import Tolerance, compare, is_finite
from graphrewrite.runtime.worker.messages import Array

_ROWS = 3
_MIN_BATCH = 4  # For a planted value to stand beside ordinary ones.
_MAX_SINGLE_TRIES = 32
_MAX_BROADCAST_INPUTS = 6
_MAX_CUTS = 8
_MAX_LONG_ELEMENTS = 2**20
_MAX_LONG_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class EdgeCases:
    """Which of the edge cases suit a comparison."""

    cuts: Collection[int] = ()  # See `cut_lengths`.
    single_rows: Collection[str] = ()  # The inputs that may exceed their declared batch of 1.
    empty_batch: bool = True
    non_finite: bool = True


class EdgeSearch:
    """Goes on from a search that has found its calls."""

    def __init__(self, search: InputSearch, cases: EdgeCases) -> None:
        self._search, self._cases = search, cases
        self._generator, self._ports = search.generator, search.ports
        self._first = search.found[0]
        self._base = self._first.recipe
        self.untried_cut = 0  # The shortest of the cuts that no affordable call exceeded.

    def find_calls(self) -> list[Inputs]:
        """The further calls."""
        searches = (self._values(), self._broadcasts(), self._long(), self._rows(), self._empty())
        trials = itertools.chain(*searches) if self._ports else ()
        return [trial.inputs for trial in trials if trial]

    def _values(self) -> Iterator[Trial | None]:
        """NaN and infinity, and ids at and just beyond both ends of a table."""
        parts = [
            part
            for port in self._ports
            for part in self._generator.domains[port.name].parts(port.numpy_dtype)
        ]
        tested = [each for _, each in parts if each.is_tested_for_finiteness]
        for value in (math.nan, math.inf, -math.inf) if self._cases.non_finite else ():
            yield from self._planting(dict.fromkeys(tested, value), by_column=True)
        ends = {each: ids for dtype, each in parts if (ids := self._ends(dtype, each))}
        for position in range(max(map(len, ends.values()), default=0)):
            values = {each: ids[position] for each, ids in ends.items() if position < len(ids)}
            yield from self._planting(values)

    def _ends(self, dtype: np.dtype[Any], domain: Domain) -> list[Any]:
        accepted = self._base.choice.integers if dtype.kind in "iu" else None
        if keys := domain.vocabulary:
            ends = [keys[0], keys[-1]]
            if dtype.kind == "O":
                return [key for key in ends if isinstance(key, bytes)]
            return [key for key in (*ends, -1) if isinstance(key, int)]
        if dtype.kind not in "iuf":
            return []
        if size := domain.limit or len(accepted or ()):
            return [0, size - 1, -1, size]
        is_id = domain.takes_large_ids or (dtype.kind == "i" and domain.cases)
        return [0, max(len(domain.cases) - 1, 1), -1] if is_id else []

    def _planting(
        self, values: Mapping[Domain, Any], *, by_column: bool = False
    ) -> Iterator[Trial | None]:
        """One call with all the values that A accepts, which may be so in some columns only."""

        def call(planted: Mapping[Domain, Planted]) -> Trial | None:
            choice = self._base.choice
            choices = dict.fromkeys([replace(choice, batch=max(choice.batch, _MIN_BATCH)), choice])
            recipes = (replace(self._base, choice=each, planted=planted) for each in choices)
            return self._search.first_of(recipes) if planted else None

        losses = self._search.losses
        if trial := call({domain: Planted(value) for domain, value in values.items()}):
            yield trial
            return
        widths = {
            self._generator.domains[port.name]: shape[-1]
            for port in self._ports
            if by_column and len(shape := self._first.inputs[port.name].shape) > 1
        }
        if self._search.losses > losses:  # Each column might cost as much.
            widths = {}
        accepted: dict[Domain, Planted] = {}
        for domain, value in itertools.islice(values.items(), _MAX_SINGLE_TRIES):
            if len(values) > 1 and call({domain: Planted(value)}):
                accepted[domain] = Planted(value)
                continue
            tried = range(min(widths.get(domain, 0), _MAX_SINGLE_TRIES))
            if columns := [each for each in tried if call({domain: Planted(value, [each])})]:
                accepted[domain] = Planted(value, columns)
        yield call(accepted)

    def _broadcasts(self) -> Iterator[Trial | None]:
        """One input has a single row, or a single position, beside others that have several."""
        batched, extended = self._with_open_batch(), self._generator.with_open_extent(self._ports)
        if extended:
            yield self._resized(extent=1)
        for name in batched[:_MAX_BROADCAST_INPUTS] if len(batched) > 1 else ():
            yield self._resized(one_row=name)
        for port in extended[:_MAX_BROADCAST_INPUTS] if len(extended) > 1 else ():
            yield self._resized(one_position=port.name)

    def _long(self) -> Iterator[Trial | None]:
        """The longest sequence and the largest batch that exceed the constants in `cuts`."""
        encodings = [self._generator.domains[port.name].encoding for port in self._ports]
        has_lists = any(each and not isinstance(each, Image) for each in encodings)
        if has_lists or self._generator.composites or self._generator.with_open_extent(self._ports):
            yield self._longest("extent")
        if self._with_open_batch():
            yield self._longest("batch")

    def _longest(self, size: Literal["batch", "extent"]) -> Trial | None:
        """No step more than doubles the size, so that it stops before a call gets too costly."""

        def length(trial: Trial) -> int:
            return int(getattr(trial.recipe.choice, size))

        longest = start = max(self._search.found, key=length)
        cuts = sorted(self._cases.cuts)[-_MAX_CUTS:]
        while cut := next((each for each in cuts if each >= length(longest)), None):
            if self._is_costly(longest):
                self.untried_cut = cut if size == "extent" else self.untried_cut
                break
            # Well past the cut if possible, since one more element hardly moves a mean.
            lengths = [min(2 * length(longest), n) for n in (cut + cut // 4 + 1, cut + 1)]
            batches = (1, self._base.choice.batch) if size == "extent" else lengths[:1]
            choices = [self._choice(**{"batch": b, size: n}) for n in lengths for b in batches]
            if (longer := self._first_of(choices)) is None:
                break
            longest = longer
        is_kept = longest is not start and self._search.is_stable(longest, self._first)
        return longest if is_kept else None

    def _is_costly(self, trial: Trial) -> bool:
        choice = trial.recipe.choice
        elements = max(self._generator.size(choice), choice.batch * choice.extent * 16)
        return (
            2 * elements > _MAX_LONG_ELEMENTS
            or trial.seconds > _MAX_LONG_SECONDS
            or self._search.max_growth(trial) < 2
        )

    def _rows(self) -> Iterator[Trial]:
        """Requests as TF Serving batches them, if A answers each as it would alone."""
        names = {*self._cases.single_rows, *self._with_open_batch()}
        if not self._cases.single_rows or self._generator.composites:
            return
        request = self._resized(batch=1)
        if request is None or not all(output.ndim for output in request.outputs):
            return
        requests = [request]
        for _ in range(_ROWS - 1):
            drawn = self._generator.make(request.recipe, {})
            inputs = request.inputs | {name: drawn[name] for name in names & drawn.keys()}
            if (another := self._search.attempt(request.recipe, inputs)) is None:
                return
            requests.append(another)
        joined = {
            name: np.concatenate([each.inputs[name] for each in requests])
            for name in names & request.inputs.keys()
        }
        batch = self._search.attempt(request.recipe, request.inputs | joined)
        for index, output in enumerate(batch.outputs if batch else ()):
            alone = [each.outputs[index] for each in requests]
            if len({each.shape[1:] for each in alone}) > 1:
                return
            if compare([np.concatenate(alone)], [output], Tolerance(by_column=False)).mismatch:
                return
        yield from filter(None, [batch])

    def _empty(self) -> Iterator[Trial]:
        """A batch without rows, unless A's answer to it is an accident of the kernels.

        A mean of nothing is NaN, and oneDNN's convolutions return the shape of an empty input.
        """
        if self._cases.empty_batch and self._with_open_batch():
            trial = self._search.first_of([replace(self._base, choice=self._choice(batch=0))])
            pairs = zip(trial.outputs if trial else (), self._first.outputs, strict=False)
            if trial and all(is_finite(y) and _is_emptied(y, usual) for y, usual in pairs):
                yield trial

    def _with_open_batch(self) -> list[str]:
        shapes = {port.name: self._generator.open_shape(port) for port in self._ports}
        return [name for name, shape in shapes.items() if shape and shape[0] is None]

    def _choice(self, **changes: Any) -> ShapeChoice:
        return replace(self._base.choice, **changes)

    def _resized(self, **changes: Any) -> Trial | None:
        return self._first_of([self._choice(**changes)])

    def _first_of(self, choices: Iterable[ShapeChoice]) -> Trial | None:
        return self._search.first_of(
            recipe
            for each in dict.fromkeys(choices)
            for recipe in (InputRecipe(each, Distribution.MIXED), replace(self._base, choice=each))
        )


def _is_emptied(output: Array, usual: Array) -> bool:
    """Whether each size is the usual one, or else 0."""
    sizes = zip(output.shape, usual.shape, strict=False)
    return output.ndim == usual.ndim and all(size in (0, before) for size, before in sizes)
