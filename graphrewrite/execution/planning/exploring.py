"""Searches for inputs on which a model runs, and which take it through its branches."""

import collections
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphrewrite.execution.inputs.recipes import MAX_ELEMENTS, InputMaker, Inputs, Layout, Recipe
from graphrewrite.execution.inputs.sampling import Near, Style
from graphrewrite.execution.planning.branches import Arm
from graphrewrite.execution.planning.trials import Trials
from graphrewrite.execution.planning.variations import Variations, around
from graphrewrite.execution.staging.interface import EntryTensor
from graphrewrite.execution.tolerance import Tolerance, compare, emptiness, is_uniform, nudge
from graphrewrite.runtime.worker.messages import Array, Rejected

_EXTENTS = (1, 8, 16, 28, 32, 64, 128, 224, 299, 512, 16000)
_INTEGERS = (range(1, 3), range(2), range(1, 2), range(1))
_LEVELS = (Near(0), Near(1), Near(10, 1), Near(-10, -1), Near(1000, 1), Near(-1000, -1))
_MAX_FIRST_TRIES = 150
_MAX_HINTS = 24
_MAX_USUAL_BATCH = 256
_FEW_ELEMENTS = 2**16
_MAX_SEARCH_TRIES = 400
_MAX_SEARCH_SECONDS = 15
_MAX_HANGS = 3
_MAX_ENLIVENING_TRIES = 60
# A language model answers each token with a whole vocabulary, so outputs limit a call's size too.
_MAX_OUTPUT_ELEMENTS = 2**22
# So does time, where it goes into work and not into the overhead of a call.
_SLOW_SECONDS, _MAX_CALL_SECONDS = 0.25, 8
# Errors that no choice of input cures.
_HOPELESS = re.compile(r"^(NotFound|FailedPrecondition|Key)Error|OpKernel|must feed a value")


class _Success(NamedTuple):
    recipe: Recipe
    inputs: Inputs
    outputs: list[Array]
    arms: set[Arm]
    seconds: float


class Explorer:
    """Finds the calls for one signature. What is `given` is part of each."""

    def __init__(
        self,
        trials: Trials,
        maker: InputMaker,
        given: Mapping[str, Array],
        *,
        batch: int = Layout.batch,
    ) -> None:
        self._trials = trials
        self._maker = maker
        self._given = dict(given)
        self._batch = self._given_batch() or batch
        self._found: list[_Success] = []

    def first_call(self) -> Inputs:
        """The first inputs on which the model runs. Raises the first error if there are none."""
        return self._first_success().inputs

    def explore(self) -> list[Inputs]:
        """Raises the first error if the model runs on nothing that was tried."""
        first = self._first_success()
        self._keep(first)
        if self._ports:
            self._vary(first)
            for better in self._enliven(first):
                if better.recipe.layout != first.recipe.layout:
                    self._vary(better)
            self._search_branches()
        return [success.inputs for success in self._found]

    @property
    def _ports(self) -> list[EntryTensor]:
        return self._maker.free_ports(self._given)

    def _first_success(self) -> _Success:
        errors: list[Rejected] = []
        queue = collections.deque(self._first_recipes())
        hinted: set[Layout] = set()
        while not errors or (
            queue and self._trials.hangs < _MAX_HANGS and len(errors) < _MAX_FIRST_TRIES
        ):
            recipe = queue.popleft()
            inputs = self._maker.make(recipe, self._given)
            try:
                return self._run(recipe, inputs)
            except Rejected as error:
                errors.append(error)
                if _HOPELESS.search(str(error)) or not self._ports:
                    raise
                if len(errors) == 1 and (fitted := self._fit_one_input(recipe, error)):
                    return fitted
                for layout in self._hinted_layouts(str(error), recipe.layout):
                    if layout not in hinted and len(hinted) < _MAX_HINTS:
                        hinted.add(layout)
                        queue.appendleft(replace(recipe, layout=layout))
        raise errors[0]

    def _fit_one_input(self, recipe: Recipe, error: Rejected) -> _Success | None:
        """Stretches one input until it fits, as audio must fit the table of its positions."""
        for port in self._maker.stretchable(self._ports):
            extent, gap, last_gap = recipe.layout.extent, _size_gap(error), math.inf
            while 1 < gap < last_gap:
                extent = round(extent * gap)
                pinned = replace(recipe, layout=replace(recipe.layout, pinned=(port.name, extent)))
                if not self._is_affordable(pinned.layout):
                    break
                try:
                    return self._run(pinned, self._maker.make(pinned, self._given))
                except Rejected as again:
                    gap, last_gap = _size_gap(again), gap
        return None

    def _hinted_layouts(self, error: str, layout: Layout) -> Iterator[Layout]:
        """A kernel that rejects an index or a shape usually says what it would take."""
        if bound := re.search(r"(?:not in|range of) \[0, ([1-9]\d*)\)", error):
            yield replace(layout, integers=range(int(bound[1])))
            return
        shapes = " ".join(re.findall(r"\[[\d, ]+\]", error))
        for size in sorted({*map(int, re.findall(r"\d+", shapes))} - {0, 1, layout.batch}):
            for hint in (replace(layout, batch=size), replace(layout, extent=size)):
                if size != layout.extent and self._is_affordable(hint) and self._is_likely(hint):
                    yield hint

    def _is_likely(self, hint: Layout) -> bool:
        """A large size in an error is seldom a batch, and as one it can take all the memory."""
        return hint.batch <= _MAX_USUAL_BATCH or self._maker.size(hint) <= _FEW_ELEMENTS

    def _is_affordable(self, layout: Layout) -> bool:
        size = self._maker.size
        return size(layout) <= max(MAX_ELEMENTS, size(Layout(self._batch)))

    def _first_recipes(self) -> list[Recipe]:
        usual = Layout(self._batch)
        shapes = [self._maker.open_shape(port) for port in self._maker.entry.inputs.values()]
        encodings = [self._maker.domains[port.name].encoding for port in self._ports]
        ranks = range(5) if None in shapes else [0]
        sizes = [(usual.batch, usual.extent)]
        if any(encodings) or any(shape is None or None in shape for shape in shapes):
            sizes += [(usual.batch, extent) for extent in (Layout.batch, *_EXTENTS)]
            sizes += [(1, 1)]
            sizes += [(extent, extent) for extent in (3, 4, *_EXTENTS[1:])]
        integers: list[range | None] = [None]
        if any(encodings) or any(port.numpy_dtype.kind in "iu" for port in self._ports):
            integers += _INTEGERS
        combinations = itertools.product(sizes, ranks, integers)
        layouts = (Layout(*size, rank, allowed) for size, rank, allowed in combinations)
        recipes = [Recipe(layout) for layout in layouts if self._is_affordable(layout)]
        # Constant inputs hide the most, so they wait until the usual size has failed otherwise.
        others = [Recipe(usual, style) for style in (Style.NEGATIVE, Near(1), Near(0))]
        others += map(Recipe, self._maker.uneven_layouts(usual, self._ports))
        return [*recipes[: len(integers)], *others, *recipes[len(integers) :]]

    def _given_batch(self) -> int | None:
        for name, value in self._given.items():
            shape = self._maker.entry.inputs[name].shape
            if shape and shape[0] is None:
                return len(value)
        return None

    def _vary(self, success: _Success) -> None:
        base = success.recipe
        variations = Variations(self._maker, self._ports, base)
        for style, layouts in variations.signs_and_sizes():
            if not self._keep_first(Recipe(each, style) for each in layouts):
                # One of the inputs may be choosy, which is no reason to spare the others.
                for exceptions in (*({port.name: style} for port in self._ports), base.exceptions):
                    self._keep_first(Recipe(each, base.style, exceptions) for each in layouts)
        for alternatives in (
            *variations.shapes(),
            *variations.edges(),
            *variations.masks(),
            *variations.unusual_values(),
        ):
            self._keep_first(alternatives)
        for recipe in variations.scales():
            if (scaled := self._first_of([recipe])) and self._is_stable(scaled, success):
                self._keep(scaled)
        self._keep_first(variations.sweep(self._room(success)))
        self._grow(variations, success)

    def _grow(self, variations: Variations, success: _Success) -> None:
        """Keeps only the largest call. Each step has up to four times the elements."""
        largest = None
        for alternatives in variations.growing():
            if self._room(largest or success) < 4 or not (grown := self._first_of(alternatives)):
                break
            largest = grown
        if largest:
            self._keep(largest)

    def _room(self, success: _Success) -> float:
        """By what factor a call may grow."""
        room = _MAX_OUTPUT_ELEMENTS / max(sum(output.size for output in success.outputs), 1)
        # The first call also prepares the model, so the fastest of the usual ones stands for it.
        alike = self._found if success is self._found[0] else [success]
        seconds = min(each.seconds for each in alike)
        return min(room, _MAX_CALL_SECONDS / seconds) if seconds > _SLOW_SECONDS else room

    def _enliven(self, first: _Success) -> list[_Success]:
        """Adds calls that get more out of a model which has found nothing, or always the same."""
        count, dullness = len(self._found), _dullness(self._found)
        deadline = time.monotonic() + _MAX_SEARCH_SECONDS
        candidates = itertools.islice(self._mutations(first), _MAX_ENLIVENING_TRIES)
        # A signal that is shorter than one frame gives no frames.
        for mutation in itertools.chain(candidates, self._resized(first) if dullness[0] else ()):
            if not any(dullness) or time.monotonic() > deadline:
                break
            success = self._try(*mutation)
            if success and (less := _dullness([*self._found, success])) < dullness:
                self._keep(success)
                dullness = less
        return self._found[count:]

    def _resized(self, success: _Success) -> Iterator[tuple[Recipe, Inputs]]:
        layout = success.recipe.layout
        pairs = ((replace(layout, extent=size), replace(layout, batch=size)) for size in _EXTENTS)
        for larger in itertools.chain.from_iterable(pairs):
            if self._maker.size(larger) > self._maker.size(layout) and self._is_affordable(larger):
                recipe = replace(success.recipe, layout=larger)
                yield recipe, self._maker.make(recipe, self._given)

    def _search_branches(self) -> None:
        """Changes one thing at a time, and goes on from each call that took a new branch."""
        deadline = time.monotonic() + _MAX_SEARCH_SECONDS
        pending = collections.deque(map(self._mutations, self._found))
        for _ in range(_MAX_SEARCH_TRIES):
            is_over = not pending or time.monotonic() > deadline
            if is_over or not self._trials.has_branches_left():
                return
            mutation = next(pending[0], None)
            if mutation is None:
                pending.popleft()
            elif (success := self._try(*mutation)) and success.arms - self._trials.reached:
                self._keep(success)
                pending.appendleft(self._mutations(success))

    def _mutations(self, success: _Success) -> Iterator[tuple[Recipe, Inputs]]:
        recipe, inputs, landmarks = success.recipe, success.inputs, self._trials.landmarks
        styles: list[Style | Near] = [Style.POSITIVE, Style.NEGATIVE, *_LEVELS, *around(landmarks)]
        for style, port in itertools.product([*styles, Near(b""), Near(1e-4, 1)], self._ports):
            if _suits(style, port, self._maker):
                changed = replace(recipe, exceptions={**recipe.exceptions, port.name: style})
                value = self._maker.draw(port.name, inputs[port.name].shape, changed)
                yield changed, inputs | {port.name: value}
        sizes = [size + 1 for size in landmarks if isinstance(size, int) and 0 <= size < 512]
        for size in dict.fromkeys([*sizes, *(size - 1 for size in sizes), 0]):
            for layout in (replace(recipe.layout, batch=size), replace(recipe.layout, extent=size)):
                now, then = self._maker.size(recipe.layout), self._maker.size(layout)
                if then != now and self._is_affordable(layout) and layout.extent:
                    changed = replace(recipe, layout=layout)
                    yield changed, self._maker.make(changed, self._given)

    def _keep(self, success: _Success) -> None:
        self._found.append(success)
        self._trials.reached |= success.arms

    def _keep_first(self, recipes: Iterable[Recipe]) -> bool:
        if success := self._first_of(recipes):
            self._keep(success)
        return success is not None

    def _first_of(self, recipes: Iterable[Recipe]) -> _Success | None:
        hangs = self._trials.hangs
        for recipe in recipes:
            if self._is_affordable(recipe.layout):
                success = self._try(recipe, self._maker.make(recipe, self._given))
                if success or self._trials.hangs > hangs:
                    return success
        return None

    def _is_stable(self, success: _Success, usual: _Success) -> bool:
        """Far from the inputs that it was made for, a model may overflow or turn chaotic."""
        nudged = self._try(success.recipe, {k: nudge(v) for k, v in success.inputs.items()})
        return nudged is not None and all(
            (_is_finite(a) or not _is_finite(before))
            and not compare([a], [b], Tolerance(by_column=False)).mismatch
            for a, b, before in zip(success.outputs, nudged.outputs, usual.outputs, strict=True)
        )

    def _try(self, recipe: Recipe, inputs: Inputs) -> _Success | None:
        if self._trials.hangs >= _MAX_HANGS:
            return None
        try:
            return self._run(recipe, inputs)
        except Rejected:
            return None

    def _run(self, recipe: Recipe, inputs: Inputs) -> _Success:
        start = time.monotonic()
        outputs = self._trials.run(inputs, patiently=not self._ports)
        return _Success(recipe, inputs, outputs, self._trials.last_arms, time.monotonic() - start)


def _size_gap(error: Rejected) -> float:
    """By what factor two shapes differ that an op could not broadcast; 1 for any other error."""
    found = re.search(r"Incompatible shapes: \[([\d,]+)\] vs\. \[([\d,]+)\]", str(error))
    shapes = [reversed([*map(int, text.split(","))]) for text in found.groups()] if found else []
    sizes = zip(*shapes, strict=False)
    return max((max(pair) / min(pair) for pair in sizes if min(pair) > 1), default=1)


def _dullness(calls: Sequence[_Success]) -> tuple[int, bool]:
    """How many outputs have shown nothing, and whether all have stayed the same."""
    outputs = list(zip(*(call.outputs for call in calls), strict=True))
    return sum(bool(emptiness(each)) for each in outputs), any(outputs) and all(
        map(is_uniform, outputs)
    )


def _is_finite(array: Array) -> bool:
    return array.dtype == object or bool(np.isfinite(array).all())


def _suits(style: Style | Near, port: EntryTensor, maker: InputMaker) -> bool:
    if port.numpy_dtype.kind == "b":
        return isinstance(style, Style)
    if isinstance(style, Style) or maker.domains[port.name].encoding is not None:
        return True
    return isinstance(style.level, bytes) == (port.numpy_dtype.kind == "O")
