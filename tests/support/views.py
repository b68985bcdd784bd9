"""Models for the tests of the views, built as messages so that they can be as odd as need be."""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

DEMO = Path(__file__).parents[2] / "testdata" / "demo"
FLOAT = tf.float32.as_datatype_enum
HOSTILE = "a\"b'<script>alert(1)</script>[bold red]x\x1b[2J\\N&amp;"


def demo_message():
    return saved_model_pb2.SavedModel.FromString((DEMO / "saved_model.pb").read_bytes())


def add_node(nodes, name, op, *inputs, device="", **attrs):
    node = nodes.add(name=name, op=op, input=inputs, device=device)
    node.attr["dtype" if op == "Placeholder" else "T"].type = FLOAT
    for key, value in attrs.items():
        node.attr[key].f = value
    return node


def add_call(nodes, name, function, operand):
    node = nodes.add(name=name, op="PartitionedCall", input=[operand])
    node.attr["f"].func.name = function
    for key in ("Tin", "Tout"):
        node.attr[key].list.type.append(FLOAT)
    return node


def add_function(graph, name, *, alpha=0.5, calls=()):
    """A function of one float: a LeakyRelu, and then each of `calls`."""
    function = graph.library.function.add()
    function.signature.name = name
    function.signature.input_arg.add(name="x", type=FLOAT)
    function.signature.output_arg.add(name="y", type=FLOAT)
    add_node(function.node_def, "leak", "LeakyRelu", "x", alpha=alpha)
    function.ret["y"] = "leak:activations:0"
    for index, callee in enumerate(calls):
        add_call(function.node_def, f"call{index}", callee, function.ret["y"])
        function.ret["y"] = f"call{index}:output:0"
    return function


def calling(*functions):
    """A graph that passes a placeholder through `functions`, which have yet to be added."""
    graph = tf.compat.v1.GraphDef()
    last = add_node(graph.node, "x", "Placeholder")
    for index, function in enumerate(functions):
        last = add_call(graph.node, f"call{index}", function, last.name)
    return graph


def chain(names):
    graph = calling()
    for name in names:
        add_node(graph.node, name, "Neg", graph.node[-1].name)
    return graph


def tangle(depth=300):
    """Each function calls the next twice, and the last calls the first."""
    graph = calling("f_0")
    for index in range(depth):
        add_function(graph, f"f_{index}", calls=[f"f_{(index + 1) % depth}"] * 2)
    return graph


def hostile():
    graph = calling(HOSTILE)
    add_function(graph, HOSTILE)
    add_node(graph.node, f"{HOSTILE}/n", f"{HOSTILE}Op", "call0", device=HOSTILE)
    graph.node[-1].attr[HOSTILE].s = HOSTILE.encode() + b"\xff"
    add_node(graph.node, "y", "Neg", f"{HOSTILE}/n")
    return graph


def written(message, path):
    path.write_bytes(message.SerializeToString())
    return path
