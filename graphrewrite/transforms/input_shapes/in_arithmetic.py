"""Old sizes that a model computes with, as in a mean that is written `sum / 5`."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from graphrewrite import ops
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.forwarding import forwarded_to
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.transforms.input_shapes.changed_axes import Axis, BakedInSize, ChangedAxes

_SCALINGS = ("Div", "DivNoNan", "FloorDiv", "Mul", "MulNoNan", "RealDiv")
_ALONG_NAMED_AXES = ("ArgMax", "ArgMin", "Cumsum", "EuclideanNorm", "Mean", "Sum")
_CONTRACTIONS = ops.MATMULS | ops.WHILES | {"Einsum"}
_KEEP_THE_SCALE = (
    ops.ELEMENTWISE
    | ops.RESHAPES
    | {"BiasAdd", "ConcatV2", "Mean", "Pack", "StridedSlice", "Sum", "Transpose"}
)
_CONSTANT_POWERS = {"Cast": 1, "Identity": 1, "Reciprocal": -1, "Rsqrt": -0.5, "Sqrt": 0.5}

Formula = tuple[tuple[int, float], ...]
"""A product of `(n + offset) ** power`, by offset and power."""

_N: Formula = ((0, 1),)
_N_MINUS_1: Formula = ((-1, 1),)
_FACTORS: list[Formula] = [
    *(((0, power),) for power in (1, -1, 0.5, -0.5)),
    *(_N_MINUS_1, ((-1, -1),), ((0, 1), (-1, -1))),
]


class _Count(NamedTuple):
    """A number of elements: the sizes of some changed axes, times those of some that stay."""

    axes: tuple[Axis, ...]
    factor: int = 1

    @property
    def old(self) -> int:
        return self.factor * math.prod(axis.old_size for axis in self.axes)


def sizes_in_arithmetic(nodes: Sequence[Node], changed: ChangedAxes) -> Iterator[BakedInSize]:
    counts: dict[Value, list[_Count]] = {}
    for node in nodes:
        if reduced := _reduced_by(node, changed):
            for value in _reach(node.outputs, _results_of):
                counts.setdefault(value, []).extend(reduced)
            for value in _terms_of(node, changed):
                moved = [tuple(a._replace(tensor=value) for a in count.axes) for count in reduced]
                counts.setdefault(value, []).extend(map(_Count, moved, (c.factor for c in reduced)))
    for node in nodes:
        if len(node.inputs) == 2 and node.op in ops.ELEMENTWISE:
            for slot, other in enumerate(reversed(node.inputs)):
                if found := _find(node, slot, counts.get(other, []), changed):
                    yield found


def _find(node: Node, slot: int, counts: list[_Count], changed: ChangedAxes) -> BakedInSize | None:
    dtype, other = node.inputs[slot].dtype, node.inputs[1 - slot]
    if not dtype or not (dtype.is_floating or dtype.is_integer) or node.op == "Pow":
        return None
    formulas: Sequence[Formula] = [_N] * (node.op == "Sub")
    if dtype.is_integer or node.op in _SCALINGS:
        formulas = [_N, _N_MINUS_1] if dtype.is_integer else _FACTORS
    candidates = [(count, formula) for count in counts for formula in formulas]
    if node.op in _SCALINGS:
        # Without a sum nearby only the size itself counts, and 2 is too common a factor.
        own = (a for a in changed.of(other) if a.old_size in changed.input_sizes - {2})
        candidates += [(_Count((axis,)), _N) for axis in own]
    number = _number(node.inputs[slot], changed) if candidates else None
    if number is None or number == 1:
        return None
    fitting = [
        (count, formula)
        for count, formula in candidates
        if count.old > 1
        and math.isclose(number, math.prod((count.old + a) ** p for a, p in formula), rel_tol=1e-3)
    ]
    if not fitting:
        return None
    count, formula = fitting[0]

    def follow(b: Builder) -> None:
        size = functools.reduce(b.Mul, [axis.size(b) for axis in count.axes])
        n = b.Mul(b.Cast(size, DstT=DType.FLOAT32), float(count.factor))
        factors = [b.Pow(b.AddV2(n, float(offset)), float(power)) for offset, power in formula]
        new = functools.reduce(b.Mul, factors)
        node.set_input(slot, b.Cast(b.Round(new) if dtype.is_integer else new, DstT=dtype))

    # A height cannot be told from an equal width.
    positions = {
        tuple(a.position for a in c.axes)
        for c, _ in fitting
        if c.axes[0].tensor is count.axes[0].tensor
    }
    can_follow = count.axes[0].tensor.node.graph is node.graph and len(positions) == 1
    return BakedInSize(node, number, count.axes[0], follow if can_follow else None)


def _number(value: Value, changed: ChangedAxes) -> float | None:
    """A constant with one element, also behind a Cast or a root."""
    power = 1.0
    while value.node.op in _CONSTANT_POWERS and not value.node.can_be_fed:
        power, value = power * _CONSTANT_POWERS[value.node.op], value.node.inputs[0]
    number: float | None = changed.scalar(value)
    tensor = value.constant
    if number is None and tensor and tensor.dtype.is_floating and math.prod(tensor.shape) == 1:
        number = float(tensor.numpy().item())
    return number**power if number is not None and number > 0 else None


def _reduced_by(node: Node, changed: ChangedAxes) -> list[_Count]:
    """The numbers of elements that a node adds up or chooses from."""
    if node.op in _ALONG_NAMED_AXES and (axes := changed.of(node.inputs[0])):
        dims = changed.old_shape(node.inputs[0]).dims or ()
        named = {i % len(dims) for i in changed.constants(node.inputs[1]) if i is not None}
        if gone := tuple(axis for axis in axes if axis.position in named):
            others = math.prod(dims[i] or 1 for i in named - {axis.position for axis in gone})
            return [_Count(gone), _Count(gone, others), *(_Count((axis,)) for axis in gone)]
    elif node.op in _CONTRACTIONS:
        # A loop returns its operands too, so nothing tells which axes it keeps.
        results = () if Call.of(node) else node.outputs
        left = Counter(axis.old_size for value in results for axis in changed.of(value))
        for axes in map(changed.of, node.inputs):
            if lost := Counter(axis.old_size for axis in axes) - left:
                return [_Count((axis,)) for axis in axes if axis.old_size in lost]
    return []


def _terms_of(node: Node, changed: ChangedAxes) -> Iterable[Value]:
    """The tensors that go into a sum element by element, and may be divided before it."""

    def sources(value: Value) -> Iterable[Value]:
        inputs = value.node.inputs if value.node.op in ops.ELEMENTWISE else ()
        return (each for each in inputs if changed.old_shape(each) == changed.old_shape(value))

    return _reach(sources(node.inputs[0]), sources) if node.op in ("Sum", "Cumsum") else ()


def _results_of(value: Value) -> Iterator[Value]:
    """The tensors that are computed from `value` without weights, also across calls."""
    for node, slot in value.uses:
        yield from node.outputs if node.op in _KEEP_THE_SCALE else forwarded_to(node, slot) or ()


def _reach(values: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    return list(ancestors(values, step))
