"""Finds whether a value is a given formula of earlier values, up to algebra."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis.algebra import expressions as algebra
from graphrewrite.analysis.algebra.expressions import Expr, Unsupported, as_expr, constant_of, mean
from graphrewrite.analysis.shapes.dims import Dims
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.tensors import Tensor

_MAX_NODES = 40
_MAX_CUTS = 2000
_MAX_CONSTANT_SIZE = 2**16

_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(ops.IDENTITIES | ops.GRADIENT_STOPS, lambda x: x),
    **dict.fromkeys(ops.ADDS | ops.BIAS_ADDS | {"AddN"}, lambda x, *others: sum(others, x)),
    **dict.fromkeys(("Div", "RealDiv"), operator.truediv),
    **dict.fromkeys(("Inv", "Reciprocal"), lambda x: 1 / x),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "Pow": lambda x, y: x ** _number(y),
    "Sqrt": algebra.sqrt,
    "Rsqrt": algebra.rsqrt,
    "Erf": algebra.erf,
    "Erfc": lambda x: 1 - algebra.erf(x),
    "Tanh": algebra.tanh,
    "Sigmoid": algebra.sigmoid,
}
_FUNCTIONS = {
    **dict.fromkeys(("Erf", "Erfc"), "erf"),
    **dict.fromkeys(("Tanh", "Sigmoid"), "tanh"),
    **dict.fromkeys(("Sqrt", "Rsqrt"), "root"),
    **dict.fromkeys(("Mean", "Sum"), "mean"),
}
FORMULA_OPS = frozenset({*_ELEMENTWISE, *_FUNCTIONS, *ops.RESHAPES, "Maximum", "Relu"})


@dataclass(frozen=True)
class Match:
    """A formula that was found. `match["x"]` is short for `match.bindings["x"]`."""

    value: Value
    """Its result."""
    bindings: Mapping[str, Any]
    """By name, the value of each parameter, and the number or array of each keyword-only one."""
    nodes: tuple[Node, ...]
    """The nodes that compute the result from those values and constants, with its own first."""
    axes: tuple[int, ...] = ()
    """The axes of its means, counted from the end."""

    def __getitem__(self, name: str) -> Any:
        return self.bindings[name]

    @property
    def is_exclusive(self) -> bool:
        """Whether nothing else needs the intermediate results, so that a replacement saves them."""
        nodes = set(self.nodes)
        return not any(
            node.named_by or node.control_consumers or not nodes.issuperset(node.consumers)
            for node in self.nodes[1:]
        )


class Formulas:
    """Searches share their work, so make a new one after each edit."""

    def __init__(self, dims: Dims) -> None:
        self._operands = functools.cache(_operands)
        self._expansion = functools.cache(lambda leaves: _Expansion(leaves, dims))

    def match(
        self, value: Value, pattern: Callable[..., Expr], given: Mapping[str, Any], rtol: float
    ) -> Match | None:
        wanted, variables, functions = _read_pattern(pattern)
        fixed = frozenset(given[name] for name in variables if name in given)
        if not value.dtype or not value.dtype.is_floating:
            return None
        region = _region(value, fixed, self._operands)
        for leaves, nodes in _cuts(value, region, len(variables), functions):
            found = {"root" if node.op == "Pow" else _FUNCTIONS.get(node.op) for node in nodes}
            if not (fixed <= leaves and functions <= found):
                continue
            try:
                with np.errstate(all="ignore"):
                    actual = self._expansion(leaves).through(nodes, value)
                    bindings = next(algebra.unify(wanted, actual.expr, given, rtol), None)
            except Unsupported:
                continue
            if bindings is not None and all(name in bindings for name in variables):
                varying = set(leaves)
                for node in reversed(nodes):
                    varying.update(node.outputs if varying.intersection(node.inputs) else ())
                nodes = tuple(node for node in nodes if node.outputs[0] in varying)
                return Match(value, bindings, nodes, actual.axes)
        return None


@functools.lru_cache(maxsize=256)
def _read_pattern(pattern: Callable[..., Expr]) -> tuple[Expr, list[str], set[str]]:
    parameters = inspect.signature(pattern).parameters
    kinds = {
        n: "constant" if p.kind is p.KEYWORD_ONLY else "variable" for n, p in parameters.items()
    }
    try:
        expr = pattern(**{name: algebra.symbol(kind, name, name) for name, kind in kinds.items()})
    except Unsupported:
        raise UsageError("A formula may divide only by constants and roots.") from None
    return (
        expr,
        [name for name, kind in kinds.items() if kind == "variable"],
        algebra.functions_in(expr),
    )


def _constant(value: Value) -> Tensor | None:
    is_cast = value.node.op == "Cast" and len(value.node.inputs) == 1 and not value.node.can_be_fed
    tensor = (value.node.inputs[0] if is_cast else value).constant
    is_real = tensor and (tensor.dtype.is_floating or tensor.dtype.is_integer)
    return tensor if tensor and is_real and tensor.size <= _MAX_CONSTANT_SIZE else None


def _operands(node: Node) -> list[Value] | None:
    """Those that vary; None if no formula can hold the node."""
    if node.op not in FORMULA_OPS or node.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    if not node.is_pure or node.can_be_fed or not node.is_well_formed:
        return None
    data = node.inputs if node.op in _ELEMENTWISE or node.op == "Maximum" else node.inputs[:1]
    return [value for value in data if _constant(value) is None]


def _region(
    value: Value, fixed: frozenset[Value], operands_of: Callable[[Node], list[Value] | None]
) -> dict[Node, list[Value]]:
    """The nearest nodes that a formula could hold, with their operands. Readers come first."""
    operands: dict[Node, list[Value]] = {}
    pending = [value]
    for current in pending:
        is_new = current.node not in operands and current not in fixed
        if (
            is_new
            and len(operands) < _MAX_NODES
            and (found := operands_of(current.node)) is not None
        ):
            operands[current.node] = found
            pending += found
    readers = Counter(x.node for values in operands.values() for x in values if x.node in operands)
    ordered = [node for node in operands if not readers[node]]
    for node in ordered:
        for x in operands[node]:
            readers[x.node] -= 1
            ordered += [] if readers[x.node] else [x.node]
    return {node: operands[node] for node in ordered}


def _cuts(
    value: Value, region: Mapping[Node, list[Value]], count: int, functions: set[str]
) -> Iterator[tuple[frozenset[Value], tuple[Node, ...]]]:
    """Each set of that many values from which `value` is computed, the nearest first."""
    position = {node: index for index, node in enumerate(region)}
    pending: list[tuple[frozenset[Value], frozenset[Value], tuple[Node, ...]]]
    pending = [(frozenset([value]), frozenset(), ())]
    for _ in range(_MAX_CUTS):
        if not pending:
            return
        frontier, leaves, nodes = pending.pop()
        leaves |= {each for each in frontier if each.node not in region}
        frontier -= leaves
        if len(leaves) > count or not frontier:
            yield from [(leaves, nodes)] if len(leaves) == count else []
            continue
        first = min(frontier, key=lambda each: position[each.node])
        node, rest = first.node, frontier - {first}
        if _FUNCTIONS.get(node.op) in (None, *functions) or not region[node] or node.op == "Sqrt":
            pending.append((rest.union(region[node]), leaves, (*nodes, node)))
        pending.append((rest, leaves | {first}, nodes))


class _Term(NamedTuple):
    expr: Expr
    is_squeezed: bool = False  # Whether it lacks the axes of the means, and so broadcasts wrongly.
    axes: tuple[int, ...] = ()  # Of its means.


class _Expansion:
    """Writes values as expressions in some leaves."""

    def __init__(self, leaves: frozenset[Value], dims: Dims) -> None:
        self._leaves, self._dims = leaves, dims
        self._terms = {x: _Term(algebra.symbol("value", x.name, x)) for x in leaves}

    def through(self, nodes: Sequence[Node], value: Value) -> _Term:
        """The term of a value, given the nodes between it and the leaves with readers first."""
        for node in reversed(nodes):
            if node.outputs[0] not in self._terms:
                self._terms[node.outputs[0]] = self._expand(node)
        return self._of(value)

    def _of(self, value: Value) -> _Term:
        if value not in self._terms:
            if not (tensor := _constant(value)) or not value.dtype or not self._fits(tensor.shape):
                raise Unsupported
            array = tensor.numpy().astype(value.dtype.numpy).astype(float)
            if not np.isfinite(array).all():
                raise Unsupported
            self._terms[value] = _Term(as_expr(array))
        return self._terms[value]

    def _expand(self, node: Node) -> _Term:
        if node.op in _ELEMENTWISE:
            return self._elementwise(node)
        if node.op in ("Mean", "Sum"):
            return self._mean(node)
        return self._reshape(node) if node.op in ops.RESHAPES else self._clipped(node)

    def _fits(self, shape: Sequence[int]) -> bool:
        """Whether a constant of that shape leaves the shape of the result to the leaves."""
        for dims in (self._dims.shapes.of(x).dims or () for x in self._leaves if shape):
            pairs = zip(shape[::-1], dims[::-1], strict=False)
            if len(shape) > len(dims) or any(ours not in (1, theirs) for ours, theirs in pairs):
                return False
        return True

    def _elementwise(self, node: Node) -> _Term:
        terms = list(map(self._of, node.inputs))
        is_squeezed = any(term.is_squeezed for term in terms)
        for value, term in zip(node.inputs, terms, strict=True) if is_squeezed else ():
            is_scalar = constant_of(term.expr) is not None and self._dims.shapes.of(value).rank == 0
            if not (term.is_squeezed or is_scalar):
                raise Unsupported
        expr = _ELEMENTWISE[node.op](*(term.expr for term in terms))
        is_sum = constant_of(expr) is None and node.op in ops.ADDS | ops.BIAS_ADDS | {"Sub", "AddN"}
        if is_sum and any(np.any(abs(algebra.addend_of(t.expr)) >= ops.MAX_ADDEND) for t in terms):
            raise Unsupported
        if len(axes := {term.axes for term in terms} - {()}) > 1:
            raise Unsupported
        return _Term(expr, is_squeezed, *axes)

    def _mean(self, node: Node) -> _Term:
        (x, *others), term = self._leaves, self._of(node.inputs[0])
        dims, listed = self._dims.of(x), self._dims.shapes.elements(node.inputs[1])
        if others or term.is_squeezed or not dims or not listed or None in listed:
            raise Unsupported
        axes = tuple(sorted({(axis or 0) % len(dims) - len(dims) for axis in listed}))
        if term.axes not in ((), axes) or self._dims.of(node.inputs[0]) != dims:
            raise Unsupported
        count = math.prod(dims[axis] for axis in axes) if node.op == "Sum" else 1
        if not isinstance(count, int):
            raise Unsupported
        return _Term(mean(term.expr) * float(count), not node.attrs["keep_dims"], axes)

    def _reshape(self, node: Node) -> _Term:
        """Only one that drops the axes of a mean, or brings them back."""
        (expr, _, axes), new = self._of(node.inputs[0]), self._dims.of(node.outputs[0])
        if not axes or algebra.varies(expr):
            raise Unsupported
        (x,) = self._leaves
        dims = list(enumerate(old := self._dims.of(x) or (), -len(old)))
        kept = tuple(1 if axis in axes else size for axis, size in dims)
        if new not in (kept, tuple(size for axis, size in dims if axis not in axes)):
            raise Unsupported
        return _Term(expr, new != kept, axes)

    def _clipped(self, node: Node) -> _Term:
        """A variance is clipped at 0 only against rounding."""
        terms = [term for term in map(self._of, node.inputs) if term.expr._terms]
        variance, *_ = _read_pattern(_variance)
        if len(terms) != 1 or next(algebra.unify(variance, terms[0].expr, {}, 1e-6), None) is None:
            raise Unsupported
        return terms[0]


def _variance(x: Expr) -> Expr:
    return mean(x * x) - mean(x) * mean(x)


def _number(exponent: Expr) -> float:
    if not isinstance(number := constant_of(exponent), float):
        raise Unsupported
    return number
