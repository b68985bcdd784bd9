"""Expands elementwise arithmetic, so that every spelling of one formula compares equal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array, Tensor

PASS_THROUGH = op_families.IDENTITIES | op_families.GRADIENT_STOPS
_REAL_DTYPES = (DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64)
_MAX_DEPTH = 24
_MAX_DEGREE = 4


@dataclass(frozen=True)
class Polynomial:
    """Each symbol is a letter, and a monomial such as `"xxy"` has its letters in order.

    A coefficient is a scalar, or an array that varies along the last axis only.
    """

    terms: Mapping[str, Array]

    @staticmethod
    def of(constant: float | Array = 0.0, /, **coefficients: float | Array) -> Polynomial:
        terms = {monomial: np.asarray(c, float) for monomial, c in coefficients.items()}
        return Polynomial(terms) + Polynomial({"": np.asarray(constant, float)})

    def __add__(self, other: Polynomial) -> Polynomial:
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return Polynomial({monomial: c for monomial, c in terms.items() if np.any(c)})

    def __neg__(self) -> Polynomial:
        return self * Polynomial.of(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        product = Polynomial({})
        for (ours, a), (theirs, b) in itertools.product(self.terms.items(), other.terms.items()):
            product += Polynomial({"".join(sorted(ours + theirs)): a * b})
        return product

    def is_close_to(self, other: Polynomial) -> bool:
        """Whether the coefficients agree as far as float32 can tell."""
        return self.terms.keys() == other.terms.keys() and all(
            np.allclose(c, other.terms[monomial], rtol=3e-7, atol=0)
            for monomial, c in self.terms.items()
        )


class Expansion:
    """Writes float32 values as polynomials in those that `symbols` gives one for.

    A constant must broadcast to `width` elements on the last axis without adding to `rank`.
    `other` may expand a node that is not arithmetic.
    """

    def __init__(
        self,
        symbols: Mapping[Value, Polynomial],
        *,
        rank: int = 0,
        width: int = 1,
        other: Callable[[Node, Expansion], Polynomial | None] = lambda node, expansion: None,
    ) -> None:
        self._symbols, self._rank, self._width, self._other = symbols, rank, width, other
        self._known: dict[Value, Polynomial | None] = dict(symbols)
        self._depth = 0

    def __call__(self, value: Value) -> Polynomial | None:
        if value not in self._known and self._depth < _MAX_DEPTH:
            self._depth += 1
            found = self._expand(value)
            self._depth -= 1
            is_small = found and all(len(monomial) <= _MAX_DEGREE for monomial in found.terms)
            self._known[value] = found if is_small else None
        return self._known.get(value)

    def following(self, start: Value) -> Iterator[tuple[Value, Polynomial]]:
        """The values that are computed from `start` and have an expansion, nearest first."""
        found = [start]
        for value in found:
            for output in (output for node in value.consumers for output in node.outputs[:1]):
                if output not in found and (polynomial := self(output)):
                    found.append(output)
                    yield output, polynomial

    def _expand(self, value: Value) -> Polynomial | None:
        node = value.node
        if value.dtype is not DType.FLOAT32 or node.can_be_fed:
            return None
        if tensor := _constant(value):
            fits = tensor.size == 1 or tensor.size == tensor.shape[-1] == self._width
            if not fits or len(tensor.shape) > self._rank or tensor.dtype not in _REAL_DTYPES:
                return None
            array = tensor.numpy().squeeze().astype(np.float32)
            return Polynomial.of(array) if np.isfinite(array).all() else None
        if node.op not in _ARITHMETIC or node.attrs.get("data_format", "NHWC") != "NHWC":
            return self._other(node, self)
        operands = [found for operand in node.inputs if (found := self(operand))]
        return _ARITHMETIC[node.op](*operands) if len(operands) == len(node.inputs) else None


def _constant(value: Value) -> Tensor | None:
    return (value.node.inputs[0] if value.node.op == "Cast" else value).constant


def _quotient(x: Polynomial, y: Polynomial) -> Polynomial | None:
    is_constant = y.terms.keys() == {""} and y.terms[""].all()
    return x * Polynomial.of(1 / y.terms[""]) if is_constant else None


def _power(x: Polynomial, y: Polynomial) -> Polynomial | None:
    if y.is_close_to(Polynomial.of(2)):
        return x * x
    return x * x * x if y.is_close_to(Polynomial.of(3)) else None


_ARITHMETIC: dict[str, Callable[..., Polynomial | None]] = {
    **dict.fromkeys(PASS_THROUGH, lambda x: x),
    **dict.fromkeys(op_families.ADDS | op_families.BIAS_ADDS, Polynomial.__add__),
    "Sub": Polynomial.__sub__,
    "Mul": Polynomial.__mul__,
    "Neg": Polynomial.__neg__,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "RealDiv": _quotient,
    "Pow": _power,
}


def nodes_between(x: Value, result: Value) -> list[Node]:
    """The nodes that compute `result` from `x` and constants."""

    def producers(node: Node) -> list[Node]:
        return [value.node for value in node.inputs if value is not x and not _constant(value)]

    return list(ancestors([result.node], producers))


def is_self_contained(nodes: list[Node]) -> bool:
    """Whether only the first of some nodes is needed by any other node, or by name."""
    return not any(
        node.named_by or node.control_consumers or not set(node.consumers) <= set(nodes)
        for node in nodes[1:]
    )
