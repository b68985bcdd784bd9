"""Finds the values of a scan's step that are sums of products with constant matrices.

A cell may compute its gates with one product or eight, and split, slice or concatenate on the way.
The gates have the same form in each case.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import DType, Node, Value, ops
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.fusion._rnns.scans import Scan

_Index: TypeAlias = tuple[Any, ...]
_ALL = slice(None)
_SELECTIONS = ("Split", "SplitV", "Unpack", "StridedSlice")


@dataclass(frozen=True)
class Affine:
    """`sum(operand @ matrix for operand, matrix in terms.items()) + bias`."""

    terms: dict[Value, Array]
    bias: Array

    @property
    def width(self) -> int:
        return len(self.bias)

    def columns(self, selection: slice) -> Affine:
        terms = {operand: matrix[:, selection] for operand, matrix in self.terms.items()}
        return Affine(terms, self.bias[selection])

    def __add__(self, other: Affine) -> Affine:
        terms = dict(self.terms)
        for operand, matrix in other.terms.items():
            terms[operand] = terms[operand] + matrix if operand in terms else matrix
        return Affine(terms, self.bias + other.bias)


def side_by_side(forms: list[Affine]) -> Affine:
    """The concatenation of forms that have the same operands."""
    terms = {x: np.hstack([form.terms[x] for form in forms]) for x in forms[0].terms}
    return Affine(terms, np.hstack([form.bias for form in forms]))


def affine_forms(scan: Scan) -> dict[Value, Affine]:
    """The form of each float32 or float64 value of the body that has one."""
    return _Analysis(scan).forms


class _Analysis:
    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._pieces: dict[Value, Array] = {}  # What the body cuts or casts from constants.
        self.forms: dict[Value, Affine] = {}
        for node in scan.body.sorted():
            for value in node.outputs:
                if value.dtype not in (DType.FLOAT32, DType.FLOAT64):
                    continue
                if (piece := self._piece(value)) is not None:
                    self._pieces[value] = piece
                elif (form := self._form(value)) and form.width:
                    self.forms[value] = form

    def _constant(self, value: Value) -> Array | None:
        value = value.source
        tensor = self._scan.invariants.get(value, value).constant
        return tensor.numpy() if tensor else self._pieces.get(value)

    def _piece(self, value: Value) -> Array | None:
        node = value.node
        if node.op not in (*_SELECTIONS, "Squeeze", "Cast"):
            return None
        if (whole := self._constant(_data_input(node))) is None:
            return None
        try:
            if node.op == "Cast":
                return whole.astype(np.float32 if value.dtype is DType.FLOAT32 else np.float64)
            if node.op == "Squeeze":
                return whole.squeeze(tuple(node.attrs["squeeze_dims"]) or None)
            index = _selection(value, whole.shape)
            return None if index is None else np.asarray(whole[index])
        except (IndexError, ValueError):  # TensorFlow rejects it too, should the loop take a step.
            return None

    def _form(self, value: Value) -> Affine | None:
        node = value.node
        if node.op == "MatMul":
            return self._product(node)
        if node.op in ops.ADDS | ops.BIAS_ADDS:
            return self._sum(*node.inputs) or self._sum(*reversed(node.inputs))
        if node.op in _SELECTIONS and (form := self.forms.get(_data_input(node).source)):
            match _selection(value, (0, form.width)):
                case (rows, slice() as columns) if rows in (_ALL, ...):
                    return form.columns(columns)
        return None

    def _product(self, node: Node) -> Affine | None:
        x, matrix = self._scan.origin(node.inputs[0]), self._constant(node.inputs[1])
        if matrix is None or matrix.ndim != 2 or node.attrs["transpose_a"]:
            return None
        matrix = matrix.T if node.attrs["transpose_b"] else matrix
        form = Affine({}, np.zeros(matrix.shape[1], matrix.dtype))
        start = 0
        for part, width in self._concatenated(x, len(matrix)):
            form += Affine({part: matrix[start : start + width]}, form.bias)
            start += width
        return form

    def _concatenated(self, x: Value, width: int) -> list[tuple[Value, int]]:
        """The parts that stand side by side in `x`, with their widths."""
        match x.node:
            case Node("ConcatV2", [*inputs, axis]) if _integers(axis) in ([1], [-1]):
                parts = [self._scan.origin(value) for value in inputs]
                widths = [(self._scan.dims(part) or [0])[-1] or 0 for part in parts]
                if all(widths) and sum(widths) == width:
                    return list(zip(parts, widths, strict=True))
        return [(x, width)]

    def _sum(self, x: Value, y: Value) -> Affine | None:
        if (form := self.forms.get(x.source)) is None:
            return None
        if other := self.forms.get(y.source):
            return form + other if other.width == form.width else None
        bias = self._constant(y)
        if bias is None or bias.shape not in ((), (1,), (form.width,), (1, form.width)):
            return None
        return Affine(form.terms, form.bias + bias.ravel())


def _data_input(node: Node) -> Value:
    return node.inputs[1 if node.op == "Split" else 0]


def _integers(value: Value) -> list[int] | None:
    return value.constant.numpy().ravel().tolist() if value.constant else None


def _selection(value: Value, shape: tuple[int, ...]) -> _Index | None:
    """The NumPy index that cuts `value` from its node's input, which has that shape."""
    node, rank = value.node, len(shape)
    operands = [_integers(x) for x in node.inputs if x is not _data_input(node)]
    match node.op, operands:
        case "StridedSlice", [list(begin), list(end), list(strides)]:
            return _strided_index(node, begin, end, strides)
        case "Unpack", [] if rank:
            return (*[_ALL] * (node.attrs["axis"] % rank), value.index)
        case "Split", [[int(axis)]] if -rank <= axis < rank:
            sizes = [shape[axis] // len(node.outputs)] * len(node.outputs)
        case "SplitV", [list(given), [int(axis)]] if -rank <= axis < rank:
            sizes = [shape[axis] - sum(given) - 1 if size == -1 else size for size in given]
        case _:
            return None
    if sum(sizes) != shape[axis]:
        return None
    start = sum(sizes[: value.index])
    return (*[_ALL] * (axis % rank), slice(start, start + sizes[value.index]))


def _strided_index(node: Node, begin: list[int], end: list[int], strides: list[int]) -> _Index:
    def entry(position: int, start: int, stop: int, stride: int) -> Any:
        def has(mask: str) -> bool:
            return bool(node.attrs[f"{mask}_mask"] >> position & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return start
        bounds = None if has("begin") else start, None if has("end") else stop
        return slice(*bounds, None if stride == 1 else stride)

    return tuple(map(entry, range(len(begin)), begin, end, strides))
