"""What a tensor has to do with the batch."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from graphrewrite.analysis.shapes.rules import UNKNOWN, Fact
from graphrewrite.ir.core.node import Node

BATCH = 10_007
"""Stands in for the batch size. It is prime, so a size is its multiple only if it has the batch."""


class Shared(enum.Enum):
    """The roles of a tensor that is computed from no row's elements."""

    FIXED = "It depends on no input."
    STATIC = "It depends on those sizes of the inputs that every batch has."
    SIZES = "It lists sizes, of which some are multiples of the batch size."
    COMPARISON = "It compares the batch size, so it may only choose among equal branches."
    EMPTY_LIST = "It is a TensorList to which nothing has been written."


class Rows(NamedTuple):
    """Each element is computed from one row, and in the same way for every row."""

    axis: int
    stride: int = 1
    """Position `i` along the axis belongs to the row `i // stride % BATCH`."""


class Unproven(NamedTuple):
    """The rows could not be followed through a node."""

    cause: Node
    mixes: bool = False
    """Whether that node works along the batch. Otherwise it is merely not understood."""

    def __str__(self) -> str:
        return f"the {self.cause.op} '{self.cause.name}'"


Role: TypeAlias = Shared | Rows | Unproven


class Traced(NamedTuple):
    """A tensor's role, and its shape for `BATCH` rows. A TensorList counts as stacked."""

    role: Role
    fact: Fact = UNKNOWN

    @property
    def dims(self) -> tuple[int | None, ...]:
        return self.fact.shape.dims or ()

    @property
    def is_same_for_any_batch(self) -> bool:
        return self.role in (Shared.FIXED, Shared.STATIC)

    @property
    def is_batch_major(self) -> bool:
        """Whether its first axis is the batch, so that requests can be joined and split there."""
        return self.role == Rows(0) and self.dims[0] == BATCH


def has_batch(size: int | None) -> bool:
    return bool(size) and not (size or 0) % BATCH
