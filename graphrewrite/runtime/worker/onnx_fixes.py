"""Workarounds for ops that tf2onnx 1.17 translates wrongly. This code runs in the worker.

Each is a rewriter of tf2onnx's graph, whose nodes still have TensorFlow's ops.
"""

from typing import Any

import numpy as np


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


def bound_one_hot_ids(graph: Any, nodes: list[Any]) -> list[Any]:
    """Has an id that is out of range turn nothing on.

    ONNX counts a negative id from the end. For other types than float32 tf2onnx gathers from an
    identity matrix, which also fails on an id that is too large.
    """
    from onnx import TensorProto
    from tf2onnx.utils import make_name

    def add(op: str, *inputs: str, **attrs: Any) -> Any:
        return graph.make_node(op, list(inputs), attr=attrs).output[0]

    def constant(value: np.generic) -> Any:
        return graph.make_const(make_name("one_hot"), np.array(value)).output[0]

    for node in [node for node in nodes if node.type == "OneHot"]:
        ids, depth, on, off = node.input
        ids, beyond = (add("Cast", each, to=TensorProto.INT64) for each in (ids, depth))
        bounded = add("Where", add("Less", ids, constant(np.int64(0))), beyond, ids)
        graph.copy_shape(node.input[0], bounded)
        graph.replace_input(node, node.input[0], bounded, 0)
        hot = node.output[0]
        if (dtype := graph.get_dtype(hot)) != TensorProto.FLOAT:
            readers = graph.find_output_consumers(hot)
            flags = [constant(np.float32(flag)) for flag in (1, 0)]
            graph.replace_inputs(node, [bounded, depth, *flags])
            graph.set_dtype(hot, TensorProto.FLOAT)
            select = graph.make_node(
                "SelectV2",
                [add("Cast", hot, to=TensorProto.BOOL), on, off],
                dtypes=[dtype],
                shapes=[graph.get_shape(hot)],
                skip_conversion=False,
            )
            graph.replace_all_inputs(hot, select.output[0], ops=readers)
    return list(graph.get_nodes())


REWRITERS = (bound_one_hot_ids, keep_selects)
