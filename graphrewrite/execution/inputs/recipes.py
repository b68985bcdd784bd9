"""Builds the inputs of one call."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from graphrewrite.execution.inputs.domains import Domain, Ragged, Sparse
from graphrewrite.execution.inputs.sampling import Distribution, Near, Planted, Sampler
from graphrewrite.execution.staging.interface import Entry, EntryTensor, RankedDims, narrowed
from graphrewrite.runtime.worker.messages import Array

Inputs: TypeAlias = dict[str, Array]
"""Values by the name of their port."""

MAX_ELEMENTS = 2**24


@dataclass(frozen=True)
class ShapeChoice:
    """A choice for everything that the model leaves open."""

    batch: int = 2  # An unknown first dimension.
    extent: int = 3  # Every other unknown dimension.
    rank: int = 0  # An unknown rank.
    integers: range | None = None
    longer: str = ""  # An input whose extents are twice those of the others.
    pinned: tuple[str, int] = ("", 0)  # An input that takes only one extent, and that extent.
    is_non_square: bool = False  # Only the first extent of a shape is whole; the others are halved.
    one_row: str = ""  # An input whose batch is 1, whatever that of the others.
    one_position: str = ""  # Likewise for its extents.


@dataclass(frozen=True)
class InputRecipe:
    """How to generate one call: its shapes, and a distribution that some inputs override."""

    choice: ShapeChoice
    distribution: Distribution | Near = Distribution.POSITIVE
    overrides: Mapping[str, Distribution | Near] = field(default_factory=dict)
    planted: Mapping[Domain, Planted] = field(default_factory=dict)


@dataclass(frozen=True)
class InputGenerator:
    """Generates the inputs of one entry from recipes."""

    entry: Entry
    domains: Mapping[str, Domain]
    composites: tuple[Sparse | Ragged, ...]
    rng: np.random.Generator
    encode_image: Callable[[Array, str], bytes]

    def make(self, recipe: InputRecipe, given: Mapping[str, Array]) -> Inputs:
        """Keeps the given values and draws the others."""
        inputs = dict(given)
        # Ids and their weights have to share a structure, so all composites start from one seed.
        seed = self.rng.integers(2**32)
        for composite in self.composites:
            if composite.values not in given:
                rng = (
                    self.rng
                    if recipe.distribution is Distribution.MIXED
                    else np.random.default_rng(seed)
                )
                build = self._sparse if isinstance(composite, Sparse) else self._ragged
                inputs.update(build(composite, recipe, rng))  # type: ignore[arg-type]
        for port in self.entry.inputs.values():
            if port.name not in inputs:
                inputs[port.name] = self.draw(port.name, self.shape(port, recipe.choice), recipe)
        return inputs

    def without(self, names: Collection[str]) -> "InputGenerator":
        """A generator that leaves these inputs out."""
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

    def shape(self, port: EntryTensor, choice: ShapeChoice) -> tuple[int, ...]:
        """The concrete shape of an input."""
        if port.name == choice.one_row:
            choice = replace(choice, batch=1)
        if port.name == choice.one_position:
            choice = replace(choice, extent=1)
        elif port.name == choice.pinned[0]:
            choice = replace(choice, extent=choice.pinned[1], is_non_square=False)
        elif port.name == choice.longer:
            choice = replace(choice, extent=2 * choice.extent)
        return _concrete_shape(self.open_shape(port), choice)

    def uneven_choices(
        self, choice: ShapeChoice, ports: Iterable[EntryTensor]
    ) -> list[ShapeChoice]:
        """A source and a target may differ in length, and a mask may cover a cache and more."""
        with_open_extent = self.with_open_extent(ports)
        return [
            replace(choice, longer=port.name)
            for port in with_open_extent
            if len(with_open_extent) > 1
        ]

    def with_open_extent(self, ports: Iterable[EntryTensor]) -> list[EntryTensor]:
        """The inputs with an open size besides the batch."""
        return [port for port in ports if None in (self.open_shape(port) or ())[1:]]

    def size(self, choice: ShapeChoice) -> int:
        """The number of elements in all inputs."""
        return sum(math.prod(self.shape(port, choice)) for port in self.entry.inputs.values())

    def draw(self, name: str, shape: tuple[int, ...], recipe: InputRecipe) -> Array:
        """Random values for one input."""
        distribution = recipe.overrides.get(name, recipe.distribution)
        choice = recipe.choice
        sampler = Sampler(
            self.rng,
            distribution,
            choice.extent,
            choice.integers,
            self.encode_image,
            recipe.planted,
        )
        return sampler.array(self.entry.inputs[name].numpy_dtype, shape, self.domains[name])

    def _sparse(
        self, sparse: Sparse, recipe: InputRecipe, rng: np.random.Generator
    ) -> Iterator[tuple[str, Array]]:
        open_shape = sparse.shape
        if open_shape is None:
            indices_shape = self.entry.inputs[sparse.indices].shape or (None, None)
            open_shape = (None,) * (indices_shape[-1] or 2)
        shape = _concrete_shape(open_shape, recipe.choice)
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
        self, ragged: Ragged, recipe: InputRecipe, rng: np.random.Generator
    ) -> Iterator[tuple[str, Array]]:
        count = recipe.choice.batch
        shortest = 0 if recipe.distribution is Distribution.MIXED else 1
        for name in ragged.splits:
            port = self.entry.inputs[name]
            if port.shape and port.shape[0]:
                count = port.shape[0] - 1
            lengths = rng.integers(shortest, recipe.choice.extent + 1, count)
            yield name, np.concatenate([[0], np.cumsum(lengths)]).astype(port.numpy_dtype)
            count = int(lengths.sum())
        inner = _concrete_shape(self.entry.inputs[ragged.values].shape or (None,), recipe.choice)[
            1:
        ]
        yield ragged.values, self.draw(ragged.values, (count, *inner), recipe)


def _concrete_shape(shape: RankedDims | None, choice: ShapeChoice) -> tuple[int, ...]:
    dimensions = (None,) * choice.rank if shape is None else shape
    later = choice.extent // 2 if choice.is_non_square else choice.extent
    extents = itertools.chain([choice.extent], itertools.repeat(later))
    return tuple(
        size if size is not None else next(extents) if axis else choice.batch
        for axis, size in enumerate(dimensions)
    )
