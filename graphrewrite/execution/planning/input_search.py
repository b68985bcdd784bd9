"""Searches for inputs on which a model runs, and which take it through its branches."""

import collections
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphrewrite.execution.inputs.recipes import (
    MAX_ELEMENTS,
    InputGenerator,
    InputRecipe,
    Inputs,
    ShapeChoice,
)
from graphrewrite.execution.inputs.sampling import Distribution, Near
from graphrewrite.execution.planning.branches import Arm
from graphrewrite.execution.planning.trials import TrialRunner
from graphrewrite.execution.planning.variations import Variations, around
from graphrewrite.execution.staging.interface import EntryTensor
from graphrewrite.execution.tolerance import (
    Tolerance,
    compare,
    emptiness,
    is_finite,
    is_uniform,
    nudge,
)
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
_SLOWDOWN_ALLOWED = 4
_MAX_HANGS = 3
_MAX_CRASHES = 12  # Each costs a new import of TensorFlow.
_MAX_INFORMATIVE_TRIES = 60
# A language model returns a whole vocabulary for each token, so output size limits a call too.
_MAX_OUTPUT_ELEMENTS = 2**22
# So does run time, once it is well above the fixed overhead of a call.
_SLOW_SECONDS, _MAX_CALL_SECONDS = 0.25, 8
# A sweep that is this cheap is followed by one that is up to 16 times as large.
_CHEAP_SWEEP_SECONDS, _CHEAP_SWEEP_OUTPUTS, _LONG_SWEEP = 0.1, 2**16, 2**16
# Errors that no choice of input cures.
_INPUT_INDEPENDENT_ERRORS = re.compile(
    r"^(NotFound|FailedPrecondition|Key)Error|OpKernel|must feed a value"
)


class Trial(NamedTuple):
    """A call on which the model ran."""

    recipe: InputRecipe
    inputs: Inputs
    outputs: list[Array]
    arms: set[Arm]
    seconds: float


class InputSearch:
    """Finds the calls for one signature. What is `given` is part of each."""

    def __init__(
        self,
        trials: TrialRunner,
        generator: InputGenerator,
        given: Mapping[str, Array],
        *,
        batch: int = ShapeChoice.batch,
    ) -> None:
        self._trials = trials
        self.generator = generator
        self._given = dict(given)
        self._batch = self._given_batch() or batch
        self.found: list[Trial] = []

    def first_call(self) -> Inputs:
        """The first inputs on which the model runs. Raises the first error if there are none."""
        return self._first_trial().inputs

    def find_calls(self) -> list[Inputs]:
        """Raises the first error if the model runs on nothing that was tried."""
        first = self._first_trial()
        self._keep(first)
        if self.ports:
            self._vary(first)
            for better in self._search_informative(first):
                if better.recipe.choice != first.recipe.choice:
                    self._vary(better)
            self._search_branches()
        return [trial.inputs for trial in self.found]

    @property
    def ports(self) -> list[EntryTensor]:
        """The inputs whose values it chooses."""
        return self.generator.free_ports(self._given)

    @property
    def losses(self) -> int:
        """How many calls hung or crashed, each at a high cost."""
        return self._trials.hangs + self._trials.crashes

    def _first_trial(self) -> Trial:
        errors: list[Rejected] = []
        queue = collections.deque(self._first_recipes())
        hinted: set[ShapeChoice] = set()
        while not errors or (queue and self.losses < _MAX_HANGS and len(errors) < _MAX_FIRST_TRIES):
            recipe = queue.popleft()
            inputs = self.generator.make(recipe, self._given)
            try:
                return self._run(recipe, inputs)
            except Rejected as error:
                errors.append(error)
                if _INPUT_INDEPENDENT_ERRORS.search(str(error)) or not self.ports:
                    raise
                if len(errors) == 1 and (fitted := self._fit_one_input(recipe, error)):
                    return fitted
                for choice in self._hinted_choices(str(error), recipe.choice):
                    if choice not in hinted and len(hinted) < _MAX_HINTS:
                        hinted.add(choice)
                        queue.appendleft(replace(recipe, choice=choice))
        raise errors[0]

    def _fit_one_input(self, recipe: InputRecipe, error: Rejected) -> Trial | None:
        """Lengthens one input until it broadcasts, as audio must against its position table."""
        for port in self.generator.with_open_extent(self.ports):
            extent, ratio, last_ratio = recipe.choice.extent, _size_ratio(error), math.inf
            while 1 < ratio < last_ratio:
                extent = round(extent * ratio)
                pinned = replace(recipe, choice=replace(recipe.choice, pinned=(port.name, extent)))
                if not self._is_affordable(pinned.choice):
                    break
                try:
                    return self._run(pinned, self.generator.make(pinned, self._given))
                except Rejected as again:
                    ratio, last_ratio = _size_ratio(again), ratio
        return None

    def _hinted_choices(self, error: str, choice: ShapeChoice) -> Iterator[ShapeChoice]:
        """A kernel that rejects an index or a shape usually says what it would take."""
        if bound := re.search(r"(?:not in|range of) \[0, ([1-9]\d*)\)", error):
            yield replace(choice, integers=range(int(bound[1])))
            return
        shapes = " ".join(re.findall(r"\[[\d, ]+\]", error))
        for size in sorted({*map(int, re.findall(r"\d+", shapes))} - {0, 1, choice.batch}):
            for hint in (replace(choice, batch=size), replace(choice, extent=size)):
                if size != choice.extent and self._is_affordable(hint) and self._is_likely(hint):
                    yield hint

    def _is_likely(self, hint: ShapeChoice) -> bool:
        """A large size in an error is seldom the batch size, and trying it could exhaust memory."""
        return hint.batch <= _MAX_USUAL_BATCH or self.generator.size(hint) <= _FEW_ELEMENTS

    def _is_affordable(self, choice: ShapeChoice) -> bool:
        size = self.generator.size
        return size(choice) <= max(MAX_ELEMENTS, size(ShapeChoice(self._batch)))

    def _first_recipes(self) -> list[InputRecipe]:
        usual = ShapeChoice(self._batch)
        shapes = [self.generator.open_shape(port) for port in self.generator.entry.inputs.values()]
        encodings = [self.generator.domains[port.name].encoding for port in self.ports]
        ranks = range(5) if None in shapes else [0]
        sizes = [(usual.batch, usual.extent)]
        if any(encodings) or any(shape is None or None in shape for shape in shapes):
            sizes += [(usual.batch, extent) for extent in (ShapeChoice.batch, *_EXTENTS)]
            sizes += [(1, 1)]
            sizes += [(extent, extent) for extent in (3, 4, *_EXTENTS[1:])]
        integers: list[range | None] = [None]
        if any(encodings) or any(port.numpy_dtype.kind in "iu" for port in self.ports):
            integers += _INTEGERS
        combinations = itertools.product(sizes, ranks, integers)
        choices = (ShapeChoice(*size, rank, allowed) for size, rank, allowed in combinations)
        recipes = [InputRecipe(choice) for choice in choices if self._is_affordable(choice)]
        # Constant inputs reveal the fewest faults, so they come after the random ones.
        others = [
            InputRecipe(usual, distribution)
            for distribution in (Distribution.NEGATIVE, Near(1), Near(0))
        ]
        others += map(InputRecipe, self.generator.uneven_choices(usual, self.ports))
        return [*recipes[: len(integers)], *others, *recipes[len(integers) :]]

    def _given_batch(self) -> int | None:
        for name, value in self._given.items():
            shape = self.generator.entry.inputs[name].shape
            if shape and shape[0] is None:
                return len(value)
        return None

    def _vary(self, trial: Trial) -> None:
        base = trial.recipe
        variations = Variations(self.generator, self.ports, base)
        for distribution, choices in variations.signs_and_sizes():
            if not self._keep_first(InputRecipe(each, distribution) for each in choices):
                # One input may reject these values, so they are tried on each input alone.
                for overrides in (
                    *({port.name: distribution} for port in self.ports),
                    base.overrides,
                ):
                    self._keep_first(
                        InputRecipe(each, base.distribution, overrides) for each in choices
                    )
        for alternatives in (
            *variations.shapes(),
            *variations.near_boundaries(),
            *variations.masks(),
            *variations.unusual_values(),
        ):
            self._keep_first(alternatives)
        for recipe in variations.scales():
            if (scaled := self.first_of([recipe])) and self.is_stable(scaled, trial):
                self._keep(scaled)
        self._sweep(variations, self.max_growth(trial))
        self._grow(variations, trial)

    def _sweep(self, variations: Variations, growth: float) -> None:
        short, long = variations.sweep(growth), variations.sweep(growth, limit=_LONG_SWEEP)
        if trial := self.first_of(short):
            outputs = sum(output.size for output in trial.outputs)
            is_cheap = trial.seconds < _CHEAP_SWEEP_SECONDS and outputs <= _CHEAP_SWEEP_OUTPUTS
            self._keep((self.first_of(long) if is_cheap and long != short else None) or trial)

    def _grow(self, variations: Variations, trial: Trial) -> None:
        """Keeps only the largest call. Each step has up to four times the elements."""
        largest = None
        for alternatives in variations.growing():
            if self.max_growth(largest or trial) < 4 or not (grown := self.first_of(alternatives)):
                break
            largest = grown
        if largest:
            self._keep(largest)

    def max_growth(self, trial: Trial) -> float:
        """By what factor a call may grow."""
        growth = _MAX_OUTPUT_ELEMENTS / max(sum(output.size for output in trial.outputs), 1)
        # The first call includes graph optimization, so the fastest of its size is used instead.
        alike = self.found if trial is self.found[0] else [trial]
        seconds = min(each.seconds for each in alike)
        return min(growth, _MAX_CALL_SECONDS / seconds) if seconds > _SLOW_SECONDS else growth

    def _search_informative(self, first: Trial) -> list[Trial]:
        """Adds calls that give values to an empty output, or vary a constant one."""
        count, uninformative = len(self.found), _uninformative(self.found)
        budget = self._budget()
        candidates = itertools.islice(self._mutations(first), _MAX_INFORMATIVE_TRIES)
        # A signal that is shorter than one frame gives no frames.
        for mutation in itertools.chain(
            candidates, self._resized(first) if uninformative[0] else ()
        ):
            if not any(uninformative) or not next(budget, False):
                break
            trial = self.attempt(*mutation)
            if trial and (less := _uninformative([*self.found, trial])) < uninformative:
                self._keep(trial)
                uninformative = less
        return self.found[count:]

    def _budget(self) -> Iterator[bool]:
        """One item for each try that a search may make.

        It goes by the fastest call so far, so that a busy machine makes the same tries.
        """
        fastest = max(min(trial.seconds for trial in self.found), 1e-6)
        deadline = time.monotonic() + _SLOWDOWN_ALLOWED * _MAX_SEARCH_SECONDS
        for _ in range(min(_MAX_SEARCH_TRIES, math.ceil(_MAX_SEARCH_SECONDS / fastest))):
            if time.monotonic() < deadline:
                yield True

    def _resized(self, trial: Trial) -> Iterator[tuple[InputRecipe, Inputs]]:
        choice = trial.recipe.choice
        pairs = ((replace(choice, extent=size), replace(choice, batch=size)) for size in _EXTENTS)
        for larger in itertools.chain.from_iterable(pairs):
            if self.generator.size(larger) > self.generator.size(choice) and self._is_affordable(
                larger
            ):
                recipe = replace(trial.recipe, choice=larger)
                yield recipe, self.generator.make(recipe, self._given)

    def _search_branches(self) -> None:
        """Changes one thing at a time, and goes on from each call that took a new branch."""
        pending = collections.deque(map(self._mutations, self.found))
        for _ in self._budget():
            if not pending or not self._trials.has_branches_left():
                return
            mutation = next(pending[0], None)
            if mutation is None:
                pending.popleft()
            elif (trial := self.attempt(*mutation)) and trial.arms - self._trials.reached:
                self._keep(trial)
                pending.appendleft(self._mutations(trial))

    def _mutations(self, trial: Trial) -> Iterator[tuple[InputRecipe, Inputs]]:
        recipe, inputs, boundaries = trial.recipe, trial.inputs, self._trials.boundaries
        distributions: list[Distribution | Near] = [
            Distribution.POSITIVE,
            Distribution.NEGATIVE,
            *_LEVELS,
            *around(boundaries),
        ]
        for distribution, port in itertools.product(
            [*distributions, Near(b""), Near(1e-4, 1)], self.ports
        ):
            if _applies_to(distribution, port, self.generator):
                changed = replace(recipe, overrides={**recipe.overrides, port.name: distribution})
                value = self.generator.draw(port.name, inputs[port.name].shape, changed)
                yield changed, inputs | {port.name: value}
        sizes = [size + 1 for size in boundaries if isinstance(size, int) and 0 <= size < 512]
        for size in dict.fromkeys([*sizes, *(size - 1 for size in sizes), 0]):
            for choice in (replace(recipe.choice, batch=size), replace(recipe.choice, extent=size)):
                now, then = self.generator.size(recipe.choice), self.generator.size(choice)
                if then != now and self._is_affordable(choice) and choice.extent:
                    changed = replace(recipe, choice=choice)
                    yield changed, self.generator.make(changed, self._given)

    def _keep(self, trial: Trial) -> None:
        self.found.append(trial)
        self._trials.reached |= trial.arms

    def _keep_first(self, recipes: Iterable[InputRecipe]) -> bool:
        if trial := self.first_of(recipes):
            self._keep(trial)
        return trial is not None

    def first_of(self, recipes: Iterable[InputRecipe]) -> Trial | None:
        """The first of some alternatives that the model accepts. A hang or a crash ends them."""
        losses = self.losses
        for recipe in recipes:
            if self._is_affordable(recipe.choice):
                trial = self.attempt(recipe, self.generator.make(recipe, self._given))
                if trial or self.losses > losses:
                    return trial
        return None

    def is_stable(self, trial: Trial, usual: Trial) -> bool:
        """On inputs far from its training data, a model may overflow or amplify rounding."""
        nudged = self.attempt(trial.recipe, {k: nudge(v) for k, v in trial.inputs.items()})
        return nudged is not None and all(
            (is_finite(a) or not is_finite(before))
            and not compare([a], [b], Tolerance(by_column=False)).mismatch
            for a, b, before in zip(trial.outputs, nudged.outputs, usual.outputs, strict=True)
        )

    def attempt(self, recipe: InputRecipe, inputs: Inputs) -> Trial | None:
        """One call, unless the model rejects it."""
        if self._trials.hangs >= _MAX_HANGS or self._trials.crashes >= _MAX_CRASHES:
            return None
        try:
            return self._run(recipe, inputs)
        except Rejected:
            return None

    def _run(self, recipe: InputRecipe, inputs: Inputs) -> Trial:
        start = time.monotonic()
        outputs = self._trials.run(inputs, unlimited=not self.ports)
        return Trial(recipe, inputs, outputs, self._trials.last_arms, time.monotonic() - start)


def _size_ratio(error: Rejected) -> float:
    """By what factor two shapes differ that an op could not broadcast; 1 for any other error."""
    found = re.search(r"Incompatible shapes: \[([\d,]+)\] vs\. \[([\d,]+)\]", str(error))
    shapes = [reversed([*map(int, text.split(","))]) for text in found.groups()] if found else []
    sizes = zip(*shapes, strict=False)
    return max((max(pair) / min(pair) for pair in sizes if min(pair) > 1), default=1)


def _uninformative(calls: Sequence[Trial]) -> tuple[int, bool]:
    """How many outputs were always empty or not finite, and whether all were constant."""
    outputs = list(zip(*(call.outputs for call in calls), strict=True))
    return sum(bool(emptiness(each)) for each in outputs), any(outputs) and all(
        map(is_uniform, outputs)
    )


def _applies_to(
    distribution: Distribution | Near, port: EntryTensor, generator: InputGenerator
) -> bool:
    if port.numpy_dtype.kind == "b":
        return isinstance(distribution, Distribution)
    if isinstance(distribution, Distribution) or generator.domains[port.name].encoding is not None:
        return True
    return isinstance(distribution.level, bytes) == (port.numpy_dtype.kind == "O")
