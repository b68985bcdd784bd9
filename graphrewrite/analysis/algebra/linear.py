"""Reads a value as a product with constant weights, however the graph spells that."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis.aliases import aliases_of
from graphrewrite.analysis.shapes.dims import Dims
from graphrewrite.analysis.shapes.selections import WHOLE, data_input, selection_of
from graphrewrite.ir.core.linear import Linear
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Array

_MAX_DEPTH = 24
_MAX_SCALE = 1e4  # A more extreme one could overflow or vanish in the weights.
_FLOATS = (DType.FLOAT32, DType.FLOAT64)
_KEEP_THE_ORDER = ops.RESHAPES | ops.IDENTITIES | ops.GRADIENT_STOPS
_PRODUCTS = ops.MATMULS | {"Einsum", "Conv2D"}
_ARITHMETIC = ops.ADDS | ops.BIAS_ADDS | {"Sub", "Mul", "RealDiv", "Div"}


def linear_of(value: Value, width: int, dims: Dims) -> Linear | None:
    """The form of a value that is seen as a matrix with that many columns."""
    return _Reader(dims).form(value, width, _MAX_DEPTH) if value.dtype in _FLOATS else None


class _Reader:
    def __init__(self, dims: Dims) -> None:
        self._dims, self._shapes = dims, dims.shapes
        self._forms: dict[tuple[Value, int], Linear | None] = {}

    def form(self, value: Value, width: int, depth: int) -> Linear | None:
        node = value.node
        if (value, width) not in self._forms and depth and not node.can_be_fed:
            form = self._read(value, width, depth - 1) if node.is_well_formed else None
            self._forms[value, width] = form and dataclasses.replace(
                form, nodes=(node, *form.nodes)
            )
        return self._forms.get((value, width))

    def _read(self, value: Value, width: int, depth: int) -> Linear | None:
        node = value.node
        if node.op in _KEEP_THE_ORDER:
            return self.form(node.inputs[0], width, depth)
        if node.op in _PRODUCTS and len(node.inputs) == 2:
            return self._product(node, 0, width) or self._product(node, 1, width)
        if node.op in ops.SELECTIONS:
            return self._selection(value, width, depth)
        if node.op in _ARITHMETIC and node.attrs.get("data_format", "NHWC") == "NHWC":
            return self._arithmetic(node, width, depth)
        return None

    def _product(self, node: Node, slot: int, width: int) -> Linear | None:
        x, weights = node.inputs[slot], node.inputs[1 - slot]
        if node.op == "MatMul":  # Its operand is a matrix, even where the graph does not say so.
            if slot or node.attrs["transpose_a"]:
                return None
            inner, columns = ([1], [0]) if node.attrs["transpose_b"] else ([0], [1])
        elif layout := self._layout(node, slot):
            inner, columns = layout
        else:
            return None
        sizes = self._shapes.of(weights).dims or ()
        if len(sizes) < len(inner + columns) or math.prod(sizes[a] or 0 for a in columns) != width:
            return None
        ones = [axis for axis in range(len(sizes)) if axis not in inner + columns]
        if any(sizes[axis] != 1 for axis in ones) or (array := self._array(weights)) is None:
            return None
        while (
            x.node.op in _KEEP_THE_ORDER and not x.node.can_be_fed and not x.node.inputs[0].is_ref
        ):
            x = x.node.inputs[0]
        matrix = array.transpose(ones + inner + columns).reshape(-1, width)
        return Linear({x: matrix}, np.zeros(width, matrix.dtype)) if matrix.size else None

    def _layout(self, node: Node, slot: int) -> tuple[list[int], list[int]] | None:
        """The axes of the weights that meet the operand's last, and those that end the result."""
        if (axes := self._dims.axes(node)) is None:
            return None
        data, weights, result = axes.inputs[slot], axes.inputs[1 - slot], axes.outputs[0]
        count = sum(label not in weights for label in data)
        rows, inner, columns = data[:count], data[count:], result[count:]
        if result[:count] != rows or any(label.kind != "parallel" for label in result):
            return None
        if not inner or not all(label in weights and label not in result for label in inner):
            return None
        if (
            not all(label in weights for label in columns)
            or node.inputs[0].dtype != node.inputs[1].dtype
        ):
            return None
        return list(map(weights.index, inner)), list(map(weights.index, columns))

    def _selection(self, value: Value, width: int, depth: int) -> Linear | None:
        whole = data_input(value.node)
        dims = self._shapes.of(whole).dims or ()
        index = [e for e in selection_of(value, dims, self._shapes.elements) or () if e is not None]
        first = next((axis for axis, entry in enumerate(index) if entry is not WHOLE), len(index))
        for start in reversed(range(min(first + 1, len(index)))):
            tail = [size or 0 for size in dims[start:]]
            if not 0 < math.prod(tail) <= _MAX_DEPTH * _MAX_DEPTH * width:
                break
            columns = np.arange(math.prod(tail)).reshape(tail)[tuple(index[start:])].ravel()
            if len(columns) == width:
                form = self.form(whole, math.prod(tail), depth)
                return form and form[columns]
        return None

    def _arithmetic(self, node: Node, width: int, depth: int) -> Linear | None:
        x, y = node.inputs
        if not (form := self.form(x, width, depth)) and node.op in ops.ADDS | {"Mul"}:
            x, y = y, x
            form = self.form(x, width, depth)
        if form is None:
            return None
        is_sum = node.op not in ("Mul", "RealDiv", "Div")
        sign = -1 if node.op == "Sub" else 1
        if is_sum and (other := self.form(y, width, depth)):
            return (
                form + (other if sign > 0 else other * sign)
                if self._can_add(x, y, form, other)
                else None
            )
        if (row := self._row(y, self._shapes.of(x).dims or (), width)) is None:
            return None
        if is_sum:
            is_small = (np.abs(row) < ops.MAX_ADDEND).all()
            return form + Linear({}, sign * row.astype(form.bias.dtype)) if is_small else None
        if not ((np.abs(row) > 1 / _MAX_SCALE) & (np.abs(row) < _MAX_SCALE)).all():
            return None
        return form * (row if node.op == "Mul" else 1 / row)

    def _can_add(self, x: Value, y: Value, ours: Linear, theirs: Linear) -> bool:
        if any(len(w) != len(theirs.terms.get(term, w)) for term, w in ours.terms.items()):
            return False
        # Matrices broadcast their rows as the terms of a form do.
        are_matrices = all((self._shapes.of(v).dims or ())[1:] == (ours.width,) for v in (x, y))
        return are_matrices or self._dims.of(x) == (self._dims.of(y) or NotImplemented)

    def _row(self, value: Value, dims: Sequence[int | None], width: int) -> Array | None:
        """A constant as one number for each column of a tensor with these sizes."""
        shape = self._shapes.of(value)
        if shape.dims is None or len(shape.dims) > len(dims) or not 0 < (shape.size or 0) <= width:
            return None
        tails = ([size or 0 for size in dims[start:]] for start in range(len(dims)))
        tail = next((tail for tail in tails if math.prod(tail) == width), [])
        full = [1] * (len(dims) - len(tail)) + tail
        fits = all(
            size in (1, wanted) for size, wanted in zip(shape.dims[::-1], full[::-1], strict=False)
        )
        if not fits or (array := self._array(value)) is None:
            return None
        return np.broadcast_to(np.broadcast_to(array, full).ravel(), width)

    def _array(self, value: Value, depth: int = 3) -> Array | None:
        """A constant, even if it is passed into a loop, and cut or cast there."""
        aliases = aliases_of(value, "backward")
        if len(aliases.sources) != 1 or aliases.escapes:
            return None
        (value,) = aliases.sources
        node = value.node
        if tensor := value.constant:  # Compressed weights are to stay compressed.
            return tensor.numpy() if tensor.dtype in _FLOATS else None
        sizes = self._shapes.of(value)
        if not depth or not sizes.size or node.op not in ops.SELECTIONS | ops.RESHAPES | {"Cast"}:
            return None
        if (
            whole := self._array(data_input(node), depth - 1)
        ) is None or value.dtype not in _FLOATS:
            return None
        if node.op not in ops.SELECTIONS:
            return whole.reshape(sizes.dims).astype(value.dtype.numpy, copy=False)  # type: ignore[arg-type]
        index = selection_of(value, whole.shape, self._shapes.elements)
        return None if index is None else np.asarray(whole[index])
