"""Traces each unknown size back to the first tensor that is sure to have it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis.shapes.axes import Axes
from graphrewrite.analysis.shapes.axis_rules import axes_of
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.analysis.shapes.rules import MAX_ELEMENTS
from graphrewrite.analysis.shapes.selections import data_input, selection_of
from graphrewrite.ir.core.dims import Dim, Size, Symbol, product, quotient, symbols_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.types.dtypes import DType

Sizes: TypeAlias = tuple[Size, ...]

_SHAPED_BY = {"Fill": 0, "RandomUniform": 0, "RandomStandardNormal": 0, "BroadcastTo": 1}
_numbers = itertools.count()


class _Fact(NamedTuple):
    dims: Sizes | None
    elements: Sizes | None


class Dims:
    """Answers on demand. Sizes are followed within a graph, and not across TF1 control flow."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._facts: dict[Node, list[_Fact]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._broadcast: dict[Size, frozenset[Size]] = {}  # What each result was broadcast from.

    def of(self, value: Value) -> Sizes | None:
        return self._fact(value).dims

    def elements(self, value: Value) -> Sizes | None:
        """Those of a small integer tensor, flat."""
        return self._fact(value).elements

    def axes(self, node: Node) -> Axes | None:
        return axes_of(node, self)

    def follow(self, changes: Changes[Node]) -> bool:
        """Forgets what some edits have made stale. Returns False if a new instance is needed."""
        if (revised := self.shapes.follow(changes)) is None:
            return False
        stale = dict.fromkeys([*changes.changed, *revised])
        edited = {node: self._facts.pop(node, None) for node in stale}
        for node, old in edited.items():
            if old and _with_origins(self._analyse(node)) != _with_origins(old):
                for later in ancestors([node], self._known_consumers):
                    self._facts.pop(later, None)
        return True

    def _known_consumers(self, node: Node) -> list[Node]:
        return [consumer for consumer in node.consumers if consumer in self._facts]

    def _fact(self, value: Value) -> _Fact:
        node = value.node
        facts = self._facts[node] if node in self._facts else self._analyse(node)
        return facts[value.index] if value.index < len(facts) else _Fact(None, None)

    def _analyse(self, node: Node) -> list[_Fact]:
        pending = [(node, False)]
        while pending:
            current, inputs_are_known = pending.pop()
            if inputs_are_known:
                self._facts[current] = self._derive(current)
            elif current not in self._facts:
                # This stands for a cycle too.
                self._facts[current] = facts = [self._own(value) for value in current.outputs]
                has_unknowns = any(symbols_of(s) for fact in facts for f in fact for s in f or ())
                has_unknowns |= any(fact.dims is None for fact in facts)
                if has_unknowns and _is_followed(current):
                    pending += [(current, True), *((v.node, False) for v in current.inputs)]
        return self._facts[node]

    def _own(self, value: Value) -> _Fact:
        """With a new symbol for each unknown."""

        def named(sizes: Sequence[int | None], *, is_element: bool) -> Sizes:
            return tuple(
                self._symbol((value, i, is_element), value, i, is_element) if size is None else size
                for i, size in enumerate(sizes)
            )

        shape = self.shapes.of(value)
        is_small = shape.size is not None and shape.size <= MAX_ELEMENTS
        elements = None
        if is_small and value.dtype in (DType.INT32, DType.INT64):
            known = self.shapes.elements(value) or [None] * (shape.size or 0)
            elements = named(known, is_element=True)
        return _Fact(None if shape.dims is None else named(shape.dims, is_element=False), elements)

    def _symbol(self, key: Hashable, tensor: Value, index: int, is_element: bool = False) -> Dim:
        if key not in self._numbers:
            self._numbers[key] = next(_numbers)
        return Dim((Symbol(self._numbers[key], tensor, index, is_element),))

    def _derive(self, node: Node) -> list[_Fact]:
        facts = []
        is_shaped = node.op == "Reshape" or node.op in _SHAPED_BY
        has_unknown_dims = any(symbols_of(s) for f in self._facts[node] for s in f.dims or ())
        axes = self.axes(node) if has_unknown_dims and not is_shaped else None
        for value, (dims, elements) in zip(node.outputs, self._facts[node], strict=True):
            if dims and has_unknown_dims:
                dims = _refined(dims, self._dims(value, dims, axes))
            if elements and any(map(symbols_of, elements)):
                elements = _refined(elements, self._elements(value))
            facts.append(_Fact(dims, elements))
        return facts

    def _dims(self, value: Value, own: Sizes, axes: Axes | None) -> Sequence[Size | None]:
        node = value.node
        match node.op, node.inputs:
            case "Reshape", [x, target]:
                return self._reshaped(value, self.of(x), self.elements(target) or ())
            case op, inputs if op in _SHAPED_BY:
                return self.elements(inputs[_SHAPED_BY[op]]) or ()
            case "IdentityN", inputs:
                return self.of(inputs[value.index]) or ()
            case "Range", [start, limit, step] if self.elements(start) == (0,):
                return _nonnegative(self.elements(limit)) if self.elements(step) == (1,) else ()
            case "Tile", [x, times]:
                return [
                    a * b
                    for a, b in zip(self.of(x) or (), self.elements(times) or (), strict=False)
                ]
        if axes is None or len(axes.outputs[value.index]) != len(own):
            return ()
        operands = [
            dict(zip(labels, self.of(x) or (), strict=True))
            for x, labels in zip(node.inputs, axes.inputs, strict=True)
        ]
        found: list[Size | None] = []
        for axis, label in enumerate(axes.outputs[value.index]):
            sizes = [operand[label] for operand in operands if label in operand]
            if isinstance(own[axis], int) or not sizes:
                found.append(None)
            elif label.kind in ("parallel", "reduced"):
                found.append(self._joined(sizes, value, axis) if axes.broadcasts else sizes[0])
            else:
                found.append(self._rearranged(node, sizes, axis))
        return found

    def _rearranged(self, node: Node, sizes: list[Size], axis: int) -> Size | None:
        if node.op == "ConcatV2" and len(set(sizes)) == 1:
            return sizes[0] * len(sizes)
        if node.op == "Split":
            return quotient(sizes[0], len(node.outputs))
        if node.op == "Slice":
            return next(iter(_nonnegative(self.elements(node.inputs[2]))[axis:]), None)
        return None

    def _joined(self, sizes: list[Size], value: Value, axis: int) -> Size:
        """The size to which some broadcast. Any of them may be 1."""
        parts = [self._broadcast.get(size, frozenset([size])) - {1} for size in sizes]
        whole = frozenset().union(*parts)
        if whole in parts:
            return sizes[parts.index(whole)]
        self._broadcast[joined := self._symbol(whole, value, axis)] = whole
        return joined

    def _reshaped(self, value: Value, old: Sizes | None, target: Sizes) -> Sequence[Size | None]:
        new = list(_nonnegative(target))
        if old is None or None not in new:
            return new
        others = [size for size in new if size is not None]
        if -1 in target and len(others) == len(new) - 1:
            new[target.index(-1)] = _inferred_size(old, others)
        return [
            self._symbol((old, target, axis), value, axis) if size is None else size
            for axis, size in enumerate(new)
        ]

    def _elements(self, value: Value) -> Sequence[Size]:
        node, inputs = value.node, value.node.inputs
        if node.op in ("Shape", "ShapeN", "Size"):
            dims = self.of(inputs[value.index])
            return () if dims is None else [product(dims)] if node.op == "Size" else dims
        if node.op in ops.PASS_THROUGH | ops.RESHAPES | {"Cast", "IdentityN"}:
            elements = self.elements(inputs[value.index]) or ()
            # A size fits into int32, but any other number may not.
            is_narrowed = node.op == "Cast" and value.dtype is DType.INT32
            return () if is_narrowed and None in _nonnegative(elements) else elements
        arrays = list(map(self._array, inputs))
        if any(array is None for array in arrays):
            return ()
        try:
            return list(np.ravel(self._computed(value, *arrays)).tolist())
        except (IndexError, TypeError, ValueError):  # An axis or an index is unknown or invalid.
            return ()

    def _computed(self, value: Value, *arrays: Any) -> Any:
        node = value.node
        match node.op, arrays:
            case "Pack", parts:
                return np.stack(parts, node.attrs["axis"])
            case "ConcatV2", [*parts, axis]:
                return np.concatenate(parts, axis.item())
            case op, [x, positions, *_] if op in ops.GATHERS and x.ndim == 1:
                return x[positions.astype(int)]
            case "Mul", [x, y]:
                return x * y
            case "Add" | "AddV2" | "Sub", [x, y] if not any(y.flat):
                return np.broadcast_arrays(x, y)[0]
            case "Add" | "AddV2", [x, y] if not any(x.flat):
                return np.broadcast_arrays(x, y)[1]
            case "Prod", [x, axes] if x.ndim == axes.size == 1:
                return [product(x)]
            case "FloorDiv", [x, y] if x.size == y.size == 1 and isinstance(y.item(), int):
                return [size for size in [quotient(x.item(), y.item())] if size is not None]
            case op, _ if op in ops.SELECTIONS:
                x = arrays[node.inputs.index(data_input(node))]
                index = selection_of(value, x.shape, self.shapes.elements)
                return () if index is None else x[index]
        return ()

    def _array(self, value: Value) -> Any:
        elements, dims = self.elements(value), self.shapes.of(value).dims
        return None if elements is None else np.array(elements, object).reshape(dims)


def _is_followed(node: Node) -> bool:
    if node.can_be_fed or node.op in ops.V1_CONTROL_FLOW or not node.is_well_formed:
        return False
    return not any(value.is_ref for value in node.inputs)


def _inferred_size(old: Sizes, others: Sequence[Size]) -> Size | None:
    """What a Reshape makes of -1. Where another size is 0, it leaves out all axes of that size.

    Two different sizes are not expected to be 0 at once.
    """
    size = quotient(product(old), product(others))
    for zero in {symbol for other in others for symbol in symbols_of(other)}:
        have, want = ([s for s in sizes if zero not in symbols_of(s)] for sizes in (old, others))
        if quotient(product(have), product(want)) != size:
            return None
    return size


def _nonnegative(sizes: Sizes | None) -> list[Size | None]:
    return [
        None
        if (size.may_be_negative or size.factor < 0 if isinstance(size, Dim) else size < 0)
        else size
        for size in sizes or ()
    ]


def _refined(own: Sizes, found: Sequence[Size | None]) -> Sizes:
    if len(found) != len(own):
        return own
    pairs = zip(own, found, strict=True)
    return tuple(ours if isinstance(ours, int) or new is None else new for ours, new in pairs)


def _with_origins(facts: list[_Fact]) -> object:
    sizes = [size for fact in facts for part in fact for size in part or ()]
    return facts, [(s.tensor, s.index) for size in sizes for s in symbols_of(size)]
