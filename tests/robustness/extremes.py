"""Small files that claim a great deal: memory, depth, work, or effects on the machine.

    python tests/robustness/extremes.py [MODEL ...]

writes each into the current folder and puts it through every view and pass, under caps on memory,
time and stack. It prints how each command ended.
"""

import contextlib
import io
import json
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

from graphrewrite.cli.main import parse_arguments, run_command
from graphrewrite.passes.registry import PassTable
from graphrewrite.runtime import schema, tf_import

MEMORY_CAP = 3 * 2**30
CPU_SECONDS_FOR_A_COMMAND = 30

FLOAT, INT32, STRING, INT64, BOOL = 1, 3, 7, 9, 10
STACK_CAP = 300
DEPTH = STACK_CAP + 1
TERA = [2**20, 2**20]
OPTIONS = {
    "add_batching": "max_batch_size=2",
    "load_weights": "source=SELF",
    "add_top_k": "output='y', k=1",
    "append": "model=SELF, connect={'y': 'x'}",
    "prepend": "model=SELF, connect={'y': 'x'}",
    "bind_inputs": "values={'x': 1.0}",
    "bundle_assets": "folder='.'",
    "set_tags": "tags='other'",
    "convert_precision": "to='float16'",
    "quantize": "kernel='xla', min_bytes=0",
    "downgrade_xla_modules": "tensorflow='2.19'",
    "decode_images": "input='x', size=2",
    "expose": "outputs={'seen': 'x'}",
    "extract": "outputs=['y']",
    "keep_signatures": "names=['serving_default']",
    "remap_devices": "mapping={'CPU:0': 'CPU:1'}",
    "remove_attribute": "attribute='_class'",
    "remove_nodes": "ops=['Identity']",
    "rename_attribute": "old='_a', new='_b'",
    "rename_node": "old='y', new='output'",
    "rename_op": "old='AddV2', new='Add'",
    "rename_inputs": "mapping={'x': 'input'}",
    "rename_outputs": "mapping={'y': 'output'}",
    "rename_signatures": "mapping={'serving_default': 'other'}",
    "select_implementations": "device='CPU'",
    "set_device": "device='CPU:0'",
    "set_input_shapes": "shapes={'x': [None]}",
}


def add(nodes, name, op, inputs=(), **attrs):
    attrs = {
        key: {"type": value} if isinstance(value, int) else value for key, value in attrs.items()
    }
    attrs = {key: schema.AttrValue(**fields) for key, fields in attrs.items()}
    nodes.add(name=name, op=op, input=inputs, attr=attrs)
    return name


def shape(dims):
    return {"dim": [{"size": size} for size in dims]}


def constant(nodes, name, dims, dtype=FLOAT, **elements):
    tensor = {"dtype": dtype, "tensor_shape": shape(dims), **elements}
    return add(nodes, name, "Const", dtype=dtype, value={"tensor": tensor})


def call(nodes, name, callee, operand):
    types = {"list": {"type": [FLOAT]}}
    f = {"func": {"name": callee}}
    return add(nodes, name, "PartitionedCall", [operand], f=f, Tin=types, Tout=types)


def branch(nodes, name, callee, operand):
    types, f = {"list": {"type": [FLOAT]}}, {"func": {"name": callee}}
    attrs = {"Tcond": FLOAT, "Tin": types, "Tout": types, "then_branch": f, "else_branch": f}
    return add(nodes, name, "If", [operand, operand], **attrs)


def loop(nodes, name, callee, operand):
    f = {"func": {"name": callee}}
    return add(nodes, name, "While", [operand], cond=f, body=f, T={"list": {"type": [FLOAT]}})


def function(graph, name, callee=None, through=()):
    """A function that passes its argument through some nodes which run `callee`."""
    proto = graph.library.function.add()
    proto.signature.name = name
    proto.signature.input_arg.add(name="a", type=FLOAT)
    proto.signature.output_arg.add(name="out", type=FLOAT)
    last = add(proto.node_def, "tanh", "Tanh", ["a"], T=FLOAT) + ":y:0"
    for index, make in enumerate(through):
        last = make(proto.node_def, f"n{index}", callee, last) + ":output:0"
    proto.ret["out"] = last


def nest(graph, depth, *through):
    function(graph, f"f_{depth}")
    for level in range(depth):
        function(graph, f"f_{level}", f"f_{level + 1}", through)
    return [call(graph.node, "top", "f_0", "x")]


# Each of these adds to a graph that has the input `x`, and returns the floats that are to be used.


def terabyte_constants(graph):
    nodes = graph.node
    for name in ("big", "twin"):
        constant(nodes, name, TERA, float_val=[1])
    constant(nodes, "sizes", [2**40], INT32, int_val=[1])
    constant(nodes, "texts", TERA, STRING, string_val=[b"1"])
    constant(nodes, "long_texts", [2**20], STRING, string_val=[b"1" * 2**20])
    constant(nodes, "axes", [2], INT32, int_val=[0, 1])
    function(graph, "f_0")
    return [
        add(nodes, "product", "Mul", ["x", "big"], T=FLOAT),
        add(nodes, "sum", "Sum", ["twin", "axes"], T=FLOAT),
        add(nodes, "reshaped", "Reshape", ["x", "sizes"], T=FLOAT),
        add(nodes, "parsed", "StringToNumber", ["texts"]),
        add(nodes, "long_parsed", "StringToNumber", ["long_texts"]),
        branch(nodes, "chosen", "f_0", "big"),
    ]


def terabyte_filter(graph):
    nodes, size = graph.node, 2**19
    constant(nodes, "filter", [1, 1, size, size], float_val=[1])
    constant(nodes, "scale", [size], float_val=[2])
    add(nodes, "images", "Placeholder", dtype=FLOAT, shape={"shape": shape([1, 1, 1, 2 * size])})
    attrs = {"T": FLOAT, "strides": {"list": {"i": [1] * 4}}, "padding": {"s": b"SAME"}}
    add(nodes, "conv", "Conv2D", ["images", "filter"], **attrs)
    inputs = ["conv", *["scale"] * 4]
    return [add(nodes, "norm", "FusedBatchNorm", inputs, T=FLOAT, is_training={"b": False})]


def terabyte_results(graph):
    nodes = graph.node
    constant(nodes, "dims", [2], INT32, int_val=TERA)
    constant(nodes, "one", [], float_val=[1])
    constant(nodes, "far", [], float_val=[1e12])
    constant(nodes, "cell", [1, 1], float_val=[1])
    constant(nodes, "many", [2**12], float_val=[1])
    constant(nodes, "text", [1], STRING, string_val=[b"1" * 2**16])
    constant(nodes, "times", [1], INT32, int_val=[2**19])
    add(nodes, "texts", "Tile", ["text", "times"], T=STRING)
    add(nodes, "padded", "AsString", ["many"], T=FLOAT, width={"i": 2**28})
    return [
        add(nodes, "filled", "Fill", ["dims", "one"], T=FLOAT),
        add(nodes, "tiled", "Tile", ["cell", "dims"], T=FLOAT),
        add(nodes, "range", "Range", ["one", "far", "one"], Tidx=FLOAT),
        add(nodes, "parsed", "StringToNumber", ["padded"]),
        add(nodes, "repeated", "StringToNumber", ["texts"]),
    ]


def many_constants_within_the_limit(graph):
    nodes = graph.node
    constant(nodes, "axis", [], INT32, int_val=[0])
    names = [constant(nodes, f"k{i}", [2**28 - i], float_val=[i, 1]) for i in range(200)]
    return [add(nodes, f"{name}/sum", "Sum", [name, "axis"], T=FLOAT) for name in names]


def endless_lists(graph):
    add(graph.node, "parts", "Unpack", ["x"], T=FLOAT, num={"i": 2**40})
    return [add(graph.node, "whole", "AddN", ["parts:999999999"], T=FLOAT, N={"i": 2**40})]


def high_rank(graph):
    constant(graph.node, "k", [1] * 5000, float_val=[1])
    add(graph.node, "p", "Placeholder", dtype=FLOAT, shape={"shape": shape([2**30] * 5000)})
    return [add(graph.node, f"{name}/neg", "Neg", [name], T=FLOAT) for name in "kp"]


def deep_scopes(graph):
    return [add(graph.node, "s/" * DEPTH + name, "Neg", ["x"], T=FLOAT) for name in "ab"]


def deep_calls(graph):
    return nest(graph, DEPTH, call)


def deep_branches(graph):
    return nest(graph, DEPTH, branch)


def doubling_calls(graph):
    return nest(graph, 60, call, call)


def doubling_branches(graph):
    return nest(graph, 60, branch, loop)


def recursion(graph):
    function(graph, "itself_1", "itself_1", [call, branch, loop])
    function(graph, "ping_1", "pong_1", [call])
    function(graph, "pong_1", "ping_1", [call, call])
    one = constant(graph.node, "one", [], float_val=[1])
    return [
        call(graph.node, "first", "itself_1", "x"),
        call(graph.node, "second", "ping_1", one),
        branch(graph.node, "third", "itself_1", one),
    ]


def effects(graph):
    nodes = graph.node
    constant(nodes, "path", [], STRING, string_val=[b"written"])
    constant(nodes, "own_path", [], STRING, string_val=[b"effects.pb"])
    add(nodes, "content", "ReadFile", ["own_path"])
    add(nodes, "write", "WriteFile", ["path", "content"])
    add(nodes, "print", "PrintV2", ["path"], output_stream={"s": b"file://printed"})
    add(nodes, "abort", "Abort")
    add(nodes, "length", "StringLength", ["content", "^write", "^print", "^abort"])
    return [add(nodes, "number", "Cast", ["length"], SrcT=INT32, DstT=FLOAT)]


def nested_attributes(graph):
    function(graph, "f_0")
    call(graph.node, "top", "f_0", "x")
    reference = graph.node[-1].attr["f"].func
    for _ in range(30):
        reference = reference.attr["inner"].func
        reference.name = "f_0"
    return ["top"]


MODELS = {
    build.__name__: build
    for build in (
        *(terabyte_constants, terabyte_filter, terabyte_results, many_constants_within_the_limit),
        *(endless_lists, high_rank, deep_scopes, deep_calls, deep_branches, doubling_calls),
        *(doubling_branches, recursion, effects, nested_attributes),
    )
}


def write_model(name, file):
    graph = schema.GraphDef(versions={"producer": 1000})
    add(graph.node, "x", "Placeholder", dtype=FLOAT)
    used = MODELS[name](graph)
    add(graph.node, "y", "AddN", ["x", *used], T=FLOAT, N={"i": len(used) + 1})
    file.write_bytes(graph.SerializeToString())


def commands(file):
    """By name, all but those that run the model, and `grappler`, whose limits are TensorFlow's."""
    named = {"check": ["check", file], "inspect": ["inspect", file], "diff": ["diff", file, file]}
    named["inspect --nodes"] = ["inspect", file, "--nodes"]
    named["draw"] = ["draw", file, file.with_suffix(".dot")]
    for name in sorted(set(PassTable()) - {"grappler"}):
        passes = f"--passes={name}({OPTIONS.get(name, '').replace('SELF', repr(str(file)))})"
        named[name] = ["rewrite", file, file.with_suffix(".out"), "--overwrite", passes]
    return named


def run_capped(words):
    """The exit code and the messages of a command. One that takes too long ends the process."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_COMMAND)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        return run_command(parse_arguments(list(map(str, words)))), log.getvalue()


# The marking is what is tested here. The trial runs the model, within TensorFlow's limits.
@mock.patch("graphrewrite.passes.xla._trial.failure_of", lambda *_, **__: None)
def main(names):
    tf_import.silence()
    tf_import.tensorflow()
    sys.setrecursionlimit(STACK_CAP)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    for name in names or MODELS:
        write_model(name, file := Path(f"{name}.pb"))
        for command, words in commands(file).items():
            print(f"{name}: {command}", file=sys.stderr, flush=True)
            print(json.dumps([name, command, *run_capped(words)]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
