"""The inputs to try once a model has run, each kind for a fault that the others would hide."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from graphrewrite.execution.inputs.domains import Words
from graphrewrite.execution.inputs.recipes import InputGenerator, InputRecipe, ShapeChoice
from graphrewrite.execution.inputs.sampling import Distribution, Near
from graphrewrite.execution.staging.interface import EntryTensor

Alternatives: TypeAlias = list[InputRecipe]
"""Ways to make one call. The first that the model accepts will do."""

_GROWING_EXTENTS = (8, 16, 32, 64, 128)
_MAX_GROWN_ELEMENTS = 2**16
_MAX_BOUNDARIES = 4
_MAX_MASKS = 6
_UNUSUAL_BATCH = 8
_MAX_SWEPT = 4096
_MAX_SWEPT_RECORDS = 512  # Each is encoded on its own, which is slow.


@dataclass(frozen=True)
class Variations:
    """Changes to `base`, a recipe that works, in the inputs `ports`."""

    generator: InputGenerator
    ports: Sequence[EntryTensor]
    base: InputRecipe

    def signs_and_sizes(self) -> Iterator[tuple[Distribution, list[ShapeChoice]]]:
        """Negative values, and other batch sizes and extents, each with fallbacks."""
        batch, extent = self.base.choice.batch, self.base.choice.extent
        for distribution, sizes in (
            (Distribution.MIXED, [(5, extent + 2), (5, extent * 2), (5, 5)]),
            (Distribution.MIXED, [(1, max(extent - 1, 1)), (1, 1)]),
            (Distribution.NEGATIVE, [(3, extent)]),
        ):
            sizes += [(sizes[0][0], extent), (batch, extent)]
            yield distribution, [self._choice(batch=b, extent=e) for b, e in dict.fromkeys(sizes)]

    def shapes(self) -> Iterator[Alternatives]:
        """Another rank where that is open, and extents that differ between inputs."""
        choice = self.base.choice
        if any(self.generator.open_shape(port) is None for port in self.ports):
            ranks = [rank for rank in (2, 1, 4, 3) if rank != choice.rank]
            yield [InputRecipe(self._choice(rank=rank), Distribution.MIXED) for rank in ranks]
        uneven = self.generator.uneven_choices(choice, self.ports)
        yield [replace(self.base, choice=each) for each in uneven if each != choice]

    def near_boundaries(self) -> Iterator[Alternatives]:
        """Values on each side of the constants that an input is compared with."""
        for port in self.ports:
            boundaries = self.generator.domains[port.name].boundaries[:_MAX_BOUNDARIES]
            for near in [Near(True)] if port.numpy_dtype.kind == "b" else around(boundaries):
                yield [self._with([port], near)]

    def unusual_values(self) -> Iterator[Alternatives]:
        """Text and ids as real data has them, which ordinary words and small numbers are not."""
        texts = [port for port in self.ports if port.numpy_dtype.kind == "O"]
        ids = [port for port in self.ports if self.generator.domains[port.name].takes_large_ids]
        for ports in filter(None, (texts, ids)):
            recipe = self._with(ports, Distribution.UNUSUAL)
            yield [replace(recipe, choice=self._choice(batch=_UNUSUAL_BATCH)), recipe]
        if plain := [port for port in texts if not self.generator.domains[port.name].encoding]:
            yield [self._with(plain, Near(b""))]

    def masks(self) -> Iterator[Alternatives]:
        """An attention mask must hold 0 and 1; other values, times -1e9, saturate the softmax."""
        candidates = [
            port
            for port in self._plain_numbers(min_rank=2)
            if self._shape(port)[-1] > 1 and len(self.generator.entry.inputs) > 1
        ]
        candidates.sort(key=lambda port: "mask" not in port.name.lower())
        for port in candidates[:_MAX_MASKS]:
            yield [self._with([port], Distribution.MASK)]

    def scales(self) -> Iterator[InputRecipe]:
        """Values large enough to get past the biases of a model for unscaled data."""
        floats = [port for port in self._plain_numbers(min_rank=1) if port.dtype.is_floating]
        images = [port for port in self._plain_numbers(min_rank=3) if port.numpy_dtype.kind != "b"]
        for ports, distribution in ((floats, Distribution.LARGE), (images, Distribution.PIXELS)):
            if ports:
                yield self._with(ports, distribution)

    def growing(self) -> Iterator[Alternatives]:
        """Larger extents. A tiny input uses only the middle of a filter, and early positions."""
        size, choice = self.generator.size, self.base.choice
        for extent in _GROWING_EXTENTS:
            choices = [
                self._choice(batch=batch, extent=extent, is_non_square=is_non_square)
                for batch in dict.fromkeys((1, choice.batch))
                for is_non_square in (True, False)
            ]
            by_size = {
                size(each): each
                for each in choices
                if size(replace(choice, batch=each.batch)) < size(each) <= _MAX_GROWN_ELEMENTS
            }
            if by_size:
                yield [replace(self.base, choice=each) for each in by_size.values()]

    def sweep(self, max_growth: float, *, limit: int = _MAX_SWEPT) -> Alternatives:
        """A batch with room for every index and word, up to `limit` of them."""
        choice, batch = self.base.choice, 0
        for port in self.ports:
            domain = self.generator.domains[port.name]
            count = min(domain.variety, limit)
            row = math.prod(self._shape(port)[1:])
            if isinstance(domain.encoding, Words):
                row *= choice.extent
            elif domain.encoding is not None:
                count = min(count, _MAX_SWEPT_RECORDS)
            batch = max(batch, math.ceil(count / max(row, 1)))
        per_row = max(self.generator.size(self._choice(batch=1)), 1)
        most = min(16 * _MAX_SWEPT // per_row, int(choice.batch * max_growth))
        batch = min(batch, max(most, choice.batch))
        return [InputRecipe(self._choice(batch=batch), Distribution.SWEEP)] if batch else []

    def _plain_numbers(self, *, min_rank: int) -> list[EntryTensor]:
        """The inputs that hold neither text nor indices."""
        return [
            port
            for port in self.ports
            if port.numpy_dtype.kind != "O" and len(self._shape(port)) >= min_rank
            if self.generator.domains[port.name].is_unconstrained
        ]

    def _shape(self, port: EntryTensor) -> tuple[int, ...]:
        return self.generator.shape(port, self.base.choice)

    def _choice(self, **changes: Any) -> ShapeChoice:
        return replace(self.base.choice, **changes)

    def _with(self, ports: Iterable[EntryTensor], distribution: Distribution | Near) -> InputRecipe:
        return replace(self.base, overrides={port.name: distribution for port in ports})


def around(boundaries: Iterable[Any]) -> list[Near]:
    """Values above, at and below each of some numbers, or equal to each string."""
    return [
        Near(level, side)
        for level in boundaries
        for side in ((0,) if isinstance(level, bytes) else (1, 0, -1))
    ]
