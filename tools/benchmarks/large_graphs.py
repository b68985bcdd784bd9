"""Large synthetic GraphDefs on which the passes have work to do, built without TensorFlow."""

from graphrewrite.runtime import schema

FLOAT, BOOL = 1, 10
DEVICES = ("/device:CPU:0", "/device:CPU:1")


def _add(nodes, name, op, inputs=(), device="", **attrs):
    attrs = {key: schema.AttrValue(**fields) for key, fields in attrs.items()}
    return nodes.add(name=name, op=op, input=inputs, device=device, attr=attrs)


def _math(nodes, name, op, inputs, device=""):
    _add(nodes, name, op, inputs, device, T={"type": FLOAT})
    return name


def _constant(nodes, name, value):
    tensor = {"dtype": FLOAT, "float_val": [value]}
    _add(nodes, name, "Const", dtype={"type": FLOAT}, value={"tensor": tensor})
    return name


def _start():
    graph = schema.GraphDef(versions={"producer": 1000})
    _add(graph.node, "x", "Placeholder", dtype={"type": FLOAT}, shape={"shape": {}})
    return graph


def deep(size):
    """One chain on two devices. A quarter of the nodes are unplaced constants."""
    graph, last = _start(), "x"
    for index in range(size // 4):
        device = DEVICES[index // 100 % 2]
        constant = _constant(graph.node, f"layer{index}/k", index)
        last = _math(graph.node, f"layer{index}/add", "AddV2", [last, constant], device)
        last = _math(graph.node, f"layer{index}/tanh", "Tanh", [last], device)
        last = _math(graph.node, f"layer{index}/out", "Identity", [last], device)
    _math(graph.node, "y", "Identity", [last])
    return graph


def wide(size):
    """One constant with `size` readers on two devices."""
    graph = _start()
    _constant(graph.node, "k", 2)
    readers = [_math(graph.node, f"r{i}", "Mul", ["x", "k"], DEVICES[i % 2]) for i in range(size)]
    _add(graph.node, "y", "AddN", readers, T={"type": FLOAT}, N={"i": size})
    return graph


def constants(size):
    """One chain. A quarter of the nodes are constants, each read on two devices and so cloned."""
    graph, last = _start(), "x"
    for index in range(size // 4):
        constant = _constant(graph.node, f"layer{index}/k", index)
        last = _math(graph.node, f"layer{index}/add", "AddV2", [last, constant], DEVICES[0])
        last = _math(graph.node, f"layer{index}/mul", "Mul", [last, constant], DEVICES[1])
        last = _math(graph.node, f"layer{index}/tanh", "Tanh", [last], DEVICES[1])
    _math(graph.node, "y", "Identity", [last])
    return graph


def functions(size):
    """A chain of Ifs with two functions each, one for every ten nodes, and an operand to sink."""
    graph, last = _start(), "x"
    _math(graph.node, "flag", "Greater", ["x", _constant(graph.node, "zero", 0)])
    for index in range(size // 20):
        branches = {}
        for attr, read in (("then_branch", "a"), ("else_branch", "b")):
            function = graph.library.function.add()
            function.signature.name = f"{attr}_{index}"
            for name in "ab":
                function.signature.input_arg.add(name=name, type=FLOAT)
            function.signature.output_arg.add(name="out", type=FLOAT)
            for step in range(9):
                read = _math(function.node_def, f"n{step}", "Tanh", [read], DEVICES[0]) + ":y:0"
            function.ret["out"] = read
            branches[attr] = {"func": {"name": function.signature.name}}
        operand = _math(graph.node, f"sin{index}", "Sin", [last])
        types = {"Tin": {"list": {"type": [FLOAT] * 2}}, "Tout": {"list": {"type": [FLOAT]}}}
        inputs, last = ["flag", operand, last], f"if{index}"
        _add(graph.node, last, "StatelessIf", inputs, Tcond={"type": BOOL}, **types, **branches)
    _math(graph.node, "y", "Identity", [last])
    return graph


def frozen(mebibytes, each=16):
    """A chain that adds constants of `each` MiB."""
    graph, last = _start(), "x"
    for index in range(mebibytes // each):
        node = _add(graph.node, f"k{index}", "Const", dtype={"type": FLOAT})
        tensor = node.attr["value"].tensor
        tensor.dtype, tensor.tensor_content = FLOAT, bytes([index % 64]) * (each << 20)
        tensor.tensor_shape.dim.add(size=each << 18)
        last = _math(graph.node, f"add{index}", "AddV2", [last, node.name], DEVICES[0])
    _math(graph.node, "y", "Identity", [last])
    return graph


SHAPES = {"deep": deep, "wide": wide, "constants": constants, "functions": functions}
