"""The inputs to try once a model has run, each kind for a fault that the others would hide."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from graphrewrite.execution.inputs.domains import Words
from graphrewrite.execution.inputs.recipes import InputMaker, Layout, Recipe
from graphrewrite.execution.inputs.sampling import Near, Style
from graphrewrite.execution.staging.interface import EntryTensor

Alternatives: TypeAlias = list[Recipe]
"""Ways to make one call. The first that the model accepts will do."""

_GROWING_EXTENTS = (8, 16, 32, 64, 128)
_MAX_GROWN_ELEMENTS = 2**16
_MAX_LANDMARKS = 4
_MAX_MASKS = 6
_UNUSUAL_BATCH = 8
_MAX_SWEPT = 4096
_MAX_SWEPT_RECORDS = 512  # Each is encoded on its own, which is slow.


@dataclass(frozen=True)
class Variations:
    """Departures from `base`, a recipe that works, in the inputs `ports`."""

    maker: InputMaker
    ports: Sequence[EntryTensor]
    base: Recipe

    def signs_and_sizes(self) -> Iterator[tuple[Style, list[Layout]]]:
        batch, extent = self.base.layout.batch, self.base.layout.extent
        for style, sizes in (
            (Style.MIXED, [(5, extent + 2), (5, extent * 2), (5, 5)]),
            (Style.MIXED, [(1, max(extent - 1, 1)), (1, 1)]),
            (Style.NEGATIVE, [(3, extent)]),
        ):
            sizes += [(sizes[0][0], extent), (batch, extent)]
            yield style, [self._layout(batch=b, extent=e) for b, e in dict.fromkeys(sizes)]

    def shapes(self) -> Iterator[Alternatives]:
        layout = self.base.layout
        if any(self.maker.open_shape(port) is None for port in self.ports):
            ranks = [rank for rank in (2, 1, 4, 3) if rank != layout.rank]
            yield [Recipe(self._layout(rank=rank), Style.MIXED) for rank in ranks]
        uneven = self.maker.uneven_layouts(layout, self.ports)
        yield [replace(self.base, layout=each) for each in uneven if each != layout]

    def edges(self) -> Iterator[Alternatives]:
        """Values on each side of the constants that an input is compared with."""
        for port in self.ports:
            landmarks = self.maker.domains[port.name].landmarks[:_MAX_LANDMARKS]
            for near in [Near(True)] if port.numpy_dtype.kind == "b" else around(landmarks):
                yield [self._with([port], near)]

    def unusual_values(self) -> Iterator[Alternatives]:
        """Text and ids as real data has them, which ordinary words and small numbers are not."""
        texts = [port for port in self.ports if port.numpy_dtype.kind == "O"]
        ids = [port for port in self.ports if self.maker.domains[port.name].takes_large_ids]
        for ports in filter(None, (texts, ids)):
            recipe = self._with(ports, Style.UNUSUAL)
            yield [replace(recipe, layout=self._layout(batch=_UNUSUAL_BATCH)), recipe]
        if plain := [port for port in texts if not self.maker.domains[port.name].encoding]:
            yield [self._with(plain, Near(b""))]

    def masks(self) -> Iterator[Alternatives]:
        """Other values than 0 and 1, times -1e9, leave an attention nothing to weigh."""
        candidates = [
            port
            for port in self._plain_numbers(min_rank=2)
            if self._shape(port)[-1] > 1 and len(self.maker.entry.inputs) > 1
        ]
        candidates.sort(key=lambda port: "mask" not in port.name.lower())
        for port in candidates[:_MAX_MASKS]:
            yield [self._with([port], Style.MASK)]

    def scales(self) -> Iterator[Recipe]:
        """Values large enough to get past the biases of a model for unscaled data."""
        floats = [port for port in self._plain_numbers(min_rank=1) if port.dtype.is_floating]
        images = [port for port in self._plain_numbers(min_rank=3) if port.numpy_dtype.kind != "b"]
        for ports, style in ((floats, Style.LARGE), (images, Style.PIXELS)):
            if ports:
                yield self._with(ports, style)

    def growing(self) -> Iterator[Alternatives]:
        """A tiny image or sequence meets only the middle of a kernel, and the first positions."""
        size, layout = self.maker.size, self.base.layout
        for extent in _GROWING_EXTENTS:
            layouts = [
                self._layout(batch=batch, extent=extent, is_oblong=is_oblong)
                for batch in dict.fromkeys((1, layout.batch))
                for is_oblong in (True, False)
            ]
            by_size = {
                size(each): each
                for each in layouts
                if size(replace(layout, batch=each.batch)) < size(each) <= _MAX_GROWN_ELEMENTS
            }
            if by_size:
                yield [replace(self.base, layout=each) for each in by_size.values()]

    def sweep(self, max_growth: float) -> Alternatives:
        """A batch with room for every index and word, within reason."""
        layout, batch = self.base.layout, 0
        for port in self.ports:
            domain = self.maker.domains[port.name]
            count = min(domain.variety, _MAX_SWEPT)
            row = math.prod(self._shape(port)[1:])
            if isinstance(domain.encoding, Words):
                row *= layout.extent
            elif domain.encoding is not None:
                count = min(count, _MAX_SWEPT_RECORDS)
            batch = max(batch, math.ceil(count / max(row, 1)))
        per_row = max(self.maker.size(self._layout(batch=1)), 1)
        most = min(16 * _MAX_SWEPT // per_row, int(layout.batch * max_growth))
        batch = min(batch, max(most, layout.batch))
        return [Recipe(self._layout(batch=batch), Style.SWEEP)] if batch else []

    def _plain_numbers(self, *, min_rank: int) -> list[EntryTensor]:
        """The inputs that hold neither text nor indices."""
        return [
            port
            for port in self.ports
            if port.numpy_dtype.kind != "O" and len(self._shape(port)) >= min_rank
            if self.maker.domains[port.name].is_unconstrained
        ]

    def _shape(self, port: EntryTensor) -> tuple[int, ...]:
        return self.maker.shape(port, self.base.layout)

    def _layout(self, **changes: Any) -> Layout:
        return replace(self.base.layout, **changes)

    def _with(self, ports: Iterable[EntryTensor], style: Style | Near) -> Recipe:
        return replace(self.base, exceptions={port.name: style for port in ports})


def around(landmarks: Iterable[Any]) -> list[Near]:
    return [
        Near(level, side)
        for level in landmarks
        for side in ((0,) if isinstance(level, bytes) else (1, 0, -1))
    ]
