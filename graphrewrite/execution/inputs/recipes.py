"""Builds the inputs of one call."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from graphrewrite.execution.inputs.domains import Domain, Ragged, Sparse
from graphrewrite.execution.inputs.sampling import Near, Sampler, Style
from graphrewrite.execution.staging.interface import Entry, EntryTensor, RankedDims, narrowed
from graphrewrite.runtime.worker.messages import Array

Inputs: TypeAlias = dict[str, Array]
"""Values by the name of their port."""

MAX_ELEMENTS = 2**24


@dataclass(frozen=True)
class Layout:
    """A choice for everything that the model leaves open."""

    batch: int = 2  # An unknown first dimension.
    extent: int = 3  # Every other unknown dimension.
    rank: int = 0  # An unknown rank.
    integers: range | None = None
    longer: str = ""  # An input whose extents are twice those of the others.
    pinned: tuple[str, int] = ("", 0)  # An input that takes only one extent, and that extent.
    is_oblong: bool = False  # Only the first extent of a shape is whole; the others are halved.


@dataclass(frozen=True)
class Recipe:
    layout: Layout
    style: Style | Near = Style.POSITIVE
    exceptions: Mapping[str, Style | Near] = field(default_factory=dict)


@dataclass(frozen=True)
class InputMaker:
    entry: Entry
    domains: Mapping[str, Domain]
    composites: tuple[Sparse | Ragged, ...]
    rng: np.random.Generator
    encode_image: Callable[[Array, str], bytes]

    def make(self, recipe: Recipe, given: Mapping[str, Array]) -> Inputs:
        """Keeps the given values and draws the others."""
        inputs = dict(given)
        # Ids and their weights have to share a structure, so all composites start from one seed.
        seed = self.rng.integers(2**32)
        for composite in self.composites:
            if composite.values not in given:
                rng = self.rng if recipe.style is Style.MIXED else np.random.default_rng(seed)
                build = self._sparse if isinstance(composite, Sparse) else self._ragged
                inputs.update(build(composite, recipe, rng))  # type: ignore[arg-type]
        for port in self.entry.inputs.values():
            if port.name not in inputs:
                inputs[port.name] = self.draw(port.name, self.shape(port, recipe.layout), recipe)
        return inputs

    def without(self, names: Collection[str]) -> "InputMaker":
        """A maker that leaves these inputs out."""
        inputs = {name: port for name, port in self.entry.inputs.items() if name not in names}
        return replace(self, entry=replace(self.entry, inputs=inputs))

    def free_ports(self, given: Mapping[str, Array]) -> list[EntryTensor]:
        """The inputs that hold data of our choice, rather than the structure of a composite."""
        fixed = set(given)
        for composite in self.composites:
            fixed.update(composite.structure)
        return [port for port in self.entry.inputs.values() if port.name not in fixed]

    def open_shape(self, port: EntryTensor) -> RankedDims | None:
        """The port's shape, narrowed by what its readers demand."""
        demanded = self.domains[port.name].shape
        shape = narrowed(port.shape, demanded)
        return () if shape is None and port.numpy_dtype.kind == "b" else shape

    def shape(self, port: EntryTensor, layout: Layout) -> tuple[int, ...]:
        if port.name == layout.pinned[0]:
            layout = replace(layout, extent=layout.pinned[1], is_oblong=False)
        elif port.name == layout.longer:
            layout = replace(layout, extent=2 * layout.extent)
        return _close(self.open_shape(port), layout)

    def uneven_layouts(self, layout: Layout, ports: Iterable[EntryTensor]) -> list[Layout]:
        """A source and a target may differ in length, and a mask may cover a cache and more."""
        stretchable = self.stretchable(ports)
        return [replace(layout, longer=port.name) for port in stretchable if len(stretchable) > 1]

    def stretchable(self, ports: Iterable[EntryTensor]) -> list[EntryTensor]:
        """The inputs with an open size besides the batch."""
        return [port for port in ports if None in (self.open_shape(port) or ())[1:]]

    def size(self, layout: Layout) -> int:
        return sum(math.prod(self.shape(port, layout)) for port in self.entry.inputs.values())

    def draw(self, name: str, shape: tuple[int, ...], recipe: Recipe) -> Array:
        style = recipe.exceptions.get(name, recipe.style)
        layout = recipe.layout
        sampler = Sampler(self.rng, style, layout.extent, layout.integers, self.encode_image)
        return sampler.array(self.entry.inputs[name].numpy_dtype, shape, self.domains[name])

    def _sparse(
        self, sparse: Sparse, recipe: Recipe, rng: np.random.Generator
    ) -> Iterator[tuple[str, Array]]:
        open_shape = sparse.shape
        if open_shape is None:
            indices_shape = self.entry.inputs[sparse.indices].shape or (None, None)
            open_shape = (None,) * (indices_shape[-1] or 2)
        shape = _close(open_shape, recipe.layout)
        # Every row is filled, since many readers size their result by the last row that they see.
        rows, width = shape[0], math.prod(shape[1:])
        counts = rng.integers(1, min(width, 4) + 1, rows) if width else np.zeros(rows, int)
        flat = [
            row * width + column
            for row, count in enumerate(counts)
            for column in np.sort(rng.choice(width, count, replace=False))
        ]
        yield sparse.indices, np.stack(np.unravel_index(np.array(flat, int), shape), axis=1)
        yield sparse.values, self.draw(sparse.values, (len(flat),), recipe)
        if sparse.dense_shape is not None:
            yield sparse.dense_shape, np.array(shape, np.int64)

    def _ragged(
        self, ragged: Ragged, recipe: Recipe, rng: np.random.Generator
    ) -> Iterator[tuple[str, Array]]:
        count = recipe.layout.batch
        shortest = 0 if recipe.style is Style.MIXED else 1
        for name in ragged.splits:
            port = self.entry.inputs[name]
            if port.shape and port.shape[0]:
                count = port.shape[0] - 1
            lengths = rng.integers(shortest, recipe.layout.extent + 1, count)
            yield name, np.concatenate([[0], np.cumsum(lengths)]).astype(port.numpy_dtype)
            count = int(lengths.sum())
        inner = _close(self.entry.inputs[ragged.values].shape or (None,), recipe.layout)[1:]
        yield ragged.values, self.draw(ragged.values, (count, *inner), recipe)


def _close(shape: RankedDims | None, layout: Layout) -> tuple[int, ...]:
    dimensions = (None,) * layout.rank if shape is None else shape
    later = layout.extent // 2 if layout.is_oblong else layout.extent
    extents = itertools.chain([layout.extent], itertools.repeat(later))
    return tuple(
        size if size is not None else next(extents) if axis else layout.batch
        for axis, size in enumerate(dimensions)
    )
