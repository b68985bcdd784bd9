"""Workarounds for ops that tf2onnx 1.17 translates wrongly. This code runs in the worker.

Each is a rewriter of tf2onnx's graph, whose nodes still have TensorFlow's ops.
"""

from typing import Any

_INTEGER_MIN_OPSET = 12


def keep_selects(graph: Any, nodes: list[Any]) -> list[Any]:
    """Has a Select of floats become a Where.

    tf2onnx would multiply each side by 0 or 1, which lets NaN and infinity through from the side
    that is not chosen.
    """
    from onnx import TensorProto

    floats = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in floats:
            node.set_attr("handles_nan", 1)
    return nodes


def floor_integer_division(graph: Any, nodes: list[Any]) -> list[Any]:
    """Has FloorDiv and FloorMod of signed integers round down. tf2onnx rounds toward zero."""
    from onnx import TensorProto

    signed = (TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64)
    for node in [node for node in nodes if node.type in ("FloorDiv", "FloorMod")]:
        dtype, shape = graph.get_dtype(node.output[0]), graph.get_shape(node.output[0])
        if dtype not in signed:
            continue
        if node.type == "FloorMod":
            node.type, node.skip_conversion = "Mod", True
            continue
        result = {"dtypes": [dtype], "shapes": [shape]}
        remainder = graph.make_node("Mod", list(node.input), **result).output[0]
        multiple = graph.make_node("Sub", [node.input[0], remainder], **result).output[0]
        graph.replace_input(node, node.input[0], multiple, 0)
    return list(graph.get_nodes())


def compare_integers_exactly(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx would compare them as float32, in which large ids and timestamps come out equal."""
    from onnx import TensorProto

    onnx_ops = {"Less": "Less", "Greater": "Greater", "Minimum": "Min", "Maximum": "Max"}
    integers = (TensorProto.INT32, TensorProto.INT64)
    for node in nodes if graph.opset >= _INTEGER_MIN_OPSET else ():
        if node.type in onnx_ops and graph.get_dtype(node.input[0]) in integers:
            node.type, node.skip_conversion = onnx_ops[node.type], True
    return nodes


REWRITERS = (compare_integers_exactly, floor_integer_division, keep_selects)
