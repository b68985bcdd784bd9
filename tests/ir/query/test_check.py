"""`check` calls an error what TensorFlow rejects, and a warning what it tolerates."""

import json

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support import corpus
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import run_graph


def sound():
    def build():
        x, p = placeholder("x"), placeholder("p", tf.bool)
        tf.exp(tf.cond(p, lambda: -x, lambda: x, name="if"), "y")

    return graph_def(build)


def node(message, name):
    return next(node for node in message.node if node.name == name)


def branch(message):
    return next(f for f in message.library.function if "true" in f.signature.name)


def assign(sequence, values):
    sequence[:] = values


FAULTS = {
    "dangling_input": lambda m: assign(node(m, "y").input, ["absent"]),
    "dangling_input/port": lambda m: assign(node(m, "y").input, ["x:3"]),
    "dangling_input/list": lambda m: assign(node(m, "if/Identity").input, ["if:7"]),
    "duplicate_name": lambda m: m.node.append(node(m, "x")),
    "cycle": lambda m: node(m, "if").input.append("^y"),
    "input_count": lambda m: node(m, "y").input.append("x"),
    "input_dtype": lambda m: assign(node(m, "y").input, ["p"]),
    "input_order": lambda m: assign(node(m, "y").input, ["^x", "x"]),
    "missing_attr": lambda m: node(m, "y").attr.pop("T"),
    "attr_type": lambda m: setattr(node(m, "x").attr["shape"], "i", 3),
    "call_mismatch": lambda m: branch(m).signature.input_arg.add(name="extra", type=1),
    "missing_function": lambda m: setattr(branch(m).signature, "name", "other"),
    "dangling_result": lambda m: branch(m).ret.clear(),
    "stale_attr": lambda m: node(m, "if").attr["output_shapes"].list.shape.add(),
    "bad_device": lambda m: setattr(node(m, "y"), "device", "/job:a-b"),
    "unregistered_op": lambda m: setattr(node(m, "y"), "op", "Mystery"),
    "dangling_colocation": lambda m: node(m, "y").attr["_class"].list.s.append(b"loc:@absent"),
}
TOLERATED = {
    "dangling_colocation": lambda m: branch(m).node_def[0].attr["_class"].list.s.append(b"loc:@no"),
    "bad_device": lambda m: setattr(node(m, "y").attr["_mlir_assigned_device"], "s", b"?"),
}
FEEDS = {"x:0": 0, "p:0": True}


@pytest.mark.parametrize("kind", FAULTS)
def test_what_tensorflow_rejects_is_an_error(kind):
    message = sound()
    FAULTS[kind](message)
    problems = gr.from_proto(message).check()
    assert kind.partition("/")[0] in [p.kind for p in problems if p.severity == "error"]
    with pytest.raises((ValueError, tf.errors.OpError)):
        run_graph(message, "y:0", FEEDS)


@pytest.mark.parametrize("kind", TOLERATED)
def test_what_tensorflow_tolerates_is_a_warning(kind):
    message = sound()
    TOLERATED[kind](message)
    assert [(p.severity, p.kind) for p in gr.from_proto(message).check()] == [("warning", kind)]
    assert run_graph(message, "y:0", FEEDS) == 1


def test_the_command_names_the_function_and_node(cli, tmp_path):
    message, file = sound(), tmp_path / "graph.pb"
    file.write_bytes(message.SerializeToString())
    assert cli("check", file) == (0, "No problems.\n", "")
    branch(message).node_def[0].input[0] = "absent"
    file.write_bytes(message.SerializeToString())
    status, out, _ = cli("check", file, "--json")
    (problem,) = json.loads(out)["problems"]
    assert (status, problem["node"]) == (1, branch(message).node_def[0].name)
    assert problem["function"] == branch(message).signature.name


@corpus.each()
def test_the_corpus(entry):
    errors = {p.kind for p in corpus.load(entry).check() if p.severity == "error"}
    if entry["name"] == "tf-functional-while-pbtxt":
        assert errors == {"call_mismatch"}
    else:
        assert errors == ({"unregistered_op"} if entry["unregistered_ops"] else set())
