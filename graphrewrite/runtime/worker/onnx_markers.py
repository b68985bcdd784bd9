"""Turns the markers in a TensorFlow graph into the ONNX ops that they stand for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MARKER_OP = "PyFuncStateless"
"""It has any inputs and outputs and a string attribute, and Grappler leaves it alone."""

_PREFIX = "onnx:"
_GELU_OPSET = 20


class Marker(NamedTuple):
    """An ONNX op. Its node has the inputs that are given."""

    op: str
    is_given: Sequence[bool]
    shapes: Sequence[Sequence[int | None] | None]
    attrs: Mapping[str, Any]

    @property
    def token(self) -> str:
        return _PREFIX + json.dumps(self)


def expand_markers(graph: Any, opset: int) -> list[Any]:
    """A rewriter of tf2onnx's graph, for a file that will declare `opset`."""
    for node in [node for node in graph.get_nodes() if node.type == MARKER_OP]:
        token = node.get_attr_value("token").decode(errors="replace")
        if not token.startswith(_PREFIX):
            continue
        marker = Marker(*json.loads(token.removeprefix(_PREFIX)))
        given, outputs = iter(node.input), list(node.output)
        inputs = [next(given) if is_given else "" for is_given in marker.is_given]
        while not inputs[-1]:
            inputs.pop()
        op, attrs = marker.op, marker.attrs
        types = {
            "dtypes": [graph.get_dtype(output) for output in outputs],
            "shapes": [dims and [-1 if n is None else n for n in dims] for dims in marker.shapes],
        }
        if op == "Gelu" and opset < _GELU_OPSET:
            op, inputs, attrs = "Mul", _gelu_factors(graph, inputs[0], types, **attrs), {}
        graph.remove_node(node.name)
        graph.make_node(op, inputs, attr=attrs, outputs=outputs, name=node.name, **types)
    return list(graph.get_nodes())


def _gelu_factors(graph: Any, x: str, types: Mapping[str, Any], *, approximate: str) -> list[str]:
    """The two factors of a GELU, as ONNX Runtime and TensorRT recognize it."""
    from tf2onnx.utils import make_name

    def add(op: str, *operands: str | float) -> str:
        inputs = [
            each
            if isinstance(each, str)
            else graph.make_const(make_name("gelu"), np.array(each, np.float32)).output[0]
            for each in operands
        ]
        return str(graph.make_node(op, inputs, **types).output[0])

    if approximate == "none":
        sign = add("Erf", add("Div", x, math.sqrt(2)))
    else:
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        sign = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    return [add("Mul", x, 0.5), add("Add", sign, 1.0)]
