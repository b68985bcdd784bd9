"""A StableHLO program as plain data. A value is a number, which is unique in its program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Type:
    element: str
    """NumPy's name, or else MLIR's for the whole type."""
    dims: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class Operation:
    name: str
    """Without the prefix `stablehlo.`."""
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    types: tuple[Type, ...] = ()
    """Those of the results."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its dimension numbers are among them."""
    regions: tuple[Region, ...] = ()
    scope: str = ""
    """The name scope that it was traced in."""


@dataclass(frozen=True)
class Region:
    arguments: tuple[int, ...]
    types: tuple[Type, ...]
    """Those of the arguments."""
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def producer(self, value: int) -> Operation | None:
        return next((op for op in self.operations if value in op.results), None)


@dataclass(frozen=True)
class Program:
    functions: Mapping[str, Region] = field(default_factory=dict)
    has_jax_dimensions: bool = False
    """Whether its free dimensions are JAX's, which are never broadcast to another size."""
