"""Stands an ONNX op in a TensorFlow graph, in a copy that only tf2onnx reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime.worker.onnx_markers import MARKER_OP, Marker


def onnx_op(
    b: Builder, op: str, inputs: Sequence[Value | None], shapes: Sequence[Shape], **attrs: Any
) -> list[Value]:
    """The float32 outputs of an ONNX op, with these shapes. None omits an optional input."""
    marker = Marker(op, [x is not None for x in inputs], [s.dims for s in shapes], attrs)
    outputs = getattr(b, MARKER_OP)(
        [x for x in inputs if x is not None],
        token=marker.token,
        Tout=[DType.FLOAT32] * len(shapes),
        name=op,
    )
    return [b.EnsureShape(y, shape=shape) for y, shape in zip(outputs, shapes, strict=True)]
