"""A product with constant weights, apart from how a graph spells it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.tensors import Array


@dataclass(frozen=True, eq=False)
class Linear:
    """The matrix `sum(x @ w for x, w in terms.items()) + bias`. `Builder.linear` computes it.

    Forms can be added, and multiplied by a number or by one for each column. `form[columns]` takes
    some columns.
    """

    terms: Mapping[Value, Array]
    """A matrix for each operand. The operand counts as reshaped to rows of that matrix's height."""
    bias: Array
    """One number for each column."""
    nodes: tuple[Node, ...] = ()
    """The nodes between the products and the value, both included, with the value's first."""

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.bias)

    @staticmethod
    def concat(forms: Sequence[Linear]) -> Linear:
        """Forms with the same operands, side by side."""
        terms = {x: np.hstack([form.terms[x] for form in forms]) for x in forms[0].terms}
        return Linear(terms, np.hstack([form.bias for form in forms]), _nodes(forms))

    def __getitem__(self, columns: slice | Array) -> Linear:
        terms = {x: matrix[:, columns] for x, matrix in self.terms.items()}
        return Linear(terms, self.bias[columns], self.nodes)

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for x, matrix in other.terms.items():
            terms[x] = terms[x] + matrix if x in terms else matrix
        return Linear(terms, self.bias + other.bias, _nodes([self, other]))

    def __mul__(self, factor: float | Array) -> Linear:
        scale = np.asarray(factor, self.bias.dtype)
        terms = {x: matrix * scale for x, matrix in self.terms.items()}
        return Linear(terms, self.bias * scale, self.nodes)


def _nodes(forms: Sequence[Linear]) -> tuple[Node, ...]:
    return tuple({node: None for form in forms for node in form.nodes})
