"""The Graph Transform Tool in TensorFlow's wheel is the oracle, but for its known faults."""

import collections
import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_transform_graph

import graphrewrite as gr
from tests.support import corpus
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import assert_same_values, run_graph
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
IMAGE = RNG.normal(size=(1, 9, 9, 3)).astype("float32")
FOLDING = "fold_constants(ignore_errors=true) fold_batch_norms fold_old_batch_norms"
RECIPES = {
    "deployment": f"strip_unused_nodes remove_nodes(op=Identity, op=CheckNumerics) {FOLDING}",
    "rounded": f"strip_unused_nodes {FOLDING} round_weights(num_steps=256)",
    "quantized": f"strip_unused_nodes {FOLDING} quantize_weights",
}


def weights(*shape):
    return tf.constant(RNG.uniform(0.1, 1, shape) * RNG.choice([-1, 1, 1], shape), tf.float32)


def network(size=9):
    with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
        x = tf.multiply(v1.placeholder(tf.float32, [1, size, size, 3], name="raw"), 2, name="x")
        h = tf.nn.atrous_conv2d(tf.identity(x), weights(3, 3, 3, 40), 2, "SAME")
        h = v1.nn.depthwise_conv2d(h, weights(2, 2, 40, 1), [1] * 4, "VALID", [3, 2])
        h = tf.nn.conv2d(tf.debugging.check_numerics(h, "h"), weights(1, 1, 40, 32), 1, "SAME")
        statistics = [tf.constant(np.abs(RNG.normal(size=32)) + 1, tf.float32) for _ in range(4)]
        h = tf.raw_ops.FusedBatchNorm(
            **dict(
                zip(("x", "scale", "offset", "mean", "variance"), (h, *statistics), strict=True)
            ),
            is_training=False,
        )[0]
        with tf.control_dependencies([tf.negative(h)]):
            tf.concat([h + h, h + h], 3, name="y")
    return graph.as_graph_def(add_shapes=True)


NETWORK = network()


def old_tool(message, recipe, inputs="x", outputs="y"):
    transform = _pywrap_transform_graph.TransformGraphWithStringInputs
    texts = (text.encode() for text in (inputs, outputs, recipe))
    return v1.GraphDef.FromString(transform(message.SerializeToString(), *texts))


@pytest.fixture
def transform(cli, tmp_path):
    def run(message, recipe, inputs="x", outputs="y", *, status=0):
        (source := tmp_path / "in.pb").write_bytes(message.SerializeToString())
        flags = [f"--inputs={inputs}", f"--outputs={outputs}"]
        files = [f"--in_graph={source}", f"--out_graph={tmp_path / 'out.pb'}"]
        actual, out, error = cli("transform_graph", *files, *flags, f"--transforms={recipe}")
        assert actual == status, error
        if status:
            return error
        passes = re.search('--passes="(.*)"', out)[1]
        assert (
            cli(
                "rewrite", source, tmp_path / "same.pb", *flags, f"--passes={passes}", "--overwrite"
            )[0]
            == 0
        )
        assert (tmp_path / "same.pb").read_bytes() == (tmp_path / "out.pb").read_bytes()
        return v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes())

    return run


def ops(message):
    nodes = [*message.node, *(n for f in message.library.function for n in f.node_def)]
    return collections.Counter(node.op for node in nodes)


def stored_attrs(message):
    return {name for node in message.node for name in node.attr}


def is_sorted(message):
    names = [node.name for node in message.node]
    sources = (
        (i, re.sub(r"^\^|:\d+$", "", s)) for i, n in enumerate(message.node) for s in n.input
    )
    return all(names.index(source) < position for position, source in sources)


@pytest.mark.parametrize(
    ("recipe", "holds"),
    [
        (
            'strip_unused_nodes(type=float, shape="1,9,9,3")',
            lambda m: m.node[0].name != "raw" and not ops(m)["Mul"],
        ),
        (
            "remove_nodes(op=Identity, op=CheckNumerics)",
            lambda m: not ops(m)["Identity"] + ops(m)["CheckNumerics"],
        ),
        (
            FOLDING,
            lambda m: not ops(m)["FusedBatchNorm"] and "_output_shapes" not in stored_attrs(m),
        ),
        ("merge_duplicate_nodes", lambda m: ops(m)["AddV2"] == 1),
        ("remove_device", lambda m: not any(node.device for node in m.node)),
        (
            'set_device(device="/device:CPU:1")',
            lambda m: {node.device for node in m.node} == {"/device:CPU:1"},
        ),
        (
            "remove_attribute(attribute_name=_output_shapes)",
            lambda m: "_output_shapes" not in stored_attrs(m),
        ),
        (
            "rename_attribute(old_attribute_name=use_cudnn_on_gpu, new_attribute_name=_cudnn)",
            lambda m: "_cudnn" in stored_attrs(m),
        ),
        (
            'remove_attribute(attribute_name=_output_shapes, op_name="*")',
            lambda m: "_output_shapes" not in stored_attrs(m),
        ),
        (
            'rename_attribute(old_attribute_name=_output_shapes new_attribute_name=_s op_name="*")',
            lambda m: "_s" in stored_attrs(m),
        ),
        (
            "rename_node(old_node_name=Neg, new_node_name=awaited)",
            lambda m: "^awaited" in str([node.input for node in m.node]),
        ),
        ("rename_op(old_op_name=AddV2, new_op_name=Sub)", lambda m: ops(m)["Sub"] == 2),
        (
            "remove_attribute(attribute_name=dilations) add_default_attributes",
            lambda m: "dilations" in stored_attrs(m),
        ),
        ("remove_control_dependencies", lambda m: "^" not in str([node.input for node in m.node])),
        ("backport_concatv2 sort_by_execution_order", lambda m: ops(m)["Concat"] and is_sorted(m)),
        ("obfuscate_names", lambda m: max(len(node.name) for node in m.node) <= 3),
        ("round_weights(num_steps=7)", lambda m: m.ByteSize() == NETWORK.ByteSize()),
        ("quantize_weights(minimum_size=100)", lambda m: ops(m)["Dequantize"] == 3),
        ("flatten_atrous_conv", lambda m: not ops(m)["SpaceToBatchND"]),
    ],
)
def test_each_transform_agrees_with_the_old_tool(transform, recipe, holds):
    shuffled = v1.GraphDef(node=NETWORK.node[::-1], versions=NETWORK.versions)
    ours = transform(shuffled, recipe)
    assert holds(ours)
    expected = run_graph(old_tool(NETWORK, recipe), "y:0", {"x:0": IMAGE})
    assert_same_values(expected, run_graph(ours, "y:0", {"x:0": IMAGE}), rtol=1e-4, atol=1e-3)


def test_an_input_and_an_output_can_be_renamed(transform):
    recipe = """rename_node(old_node_name=raw new_node_name=image)
        rename_node(old_node_name=y new_node_name=scores) strip_unused_nodes"""
    actual = run_graph(transform(NETWORK, recipe, "raw"), "scores:0", {"image:0": IMAGE})
    assert_same_values(run_graph(NETWORK, "y:0", {"raw:0": IMAGE}), actual)


def test_partitioned_calls_are_inlined(transform):
    double = tf.function(lambda x: x * 2, autograph=False)
    message = graph_def(lambda: tf.identity(double(placeholder("x")), "y"))
    ours = transform(message, "inline_partitionedcall")
    assert not ops(ours)["PartitionedCall"] and run_graph(ours, "y:0", {"x:0": 2}) == 4


def test_an_atrous_convolution_of_any_size_is_flattened(transform):
    ours = transform(message := network(None), "flatten_atrous_conv", "raw")
    assert not ops(ours)["SpaceToBatchND"]
    expected, actual = (run_graph(m, "y:0", {"raw:0": IMAGE}) for m in (message, ours))
    assert_same_values(expected, actual, rtol=1e-4, atol=1e-3)


def test_control_flow_survives_and_functions_are_reached(transform):
    with switch_and_merge(), tf.Graph().as_default() as graph:
        h, flag = tf.identity_n([v1.placeholder(tf.float32, [2]), v1.placeholder(tf.bool, [])], "x")
        h = tf.cond(tf.identity(flag, "flag"), lambda: tf.constant([7.0, 8.0]), lambda: h)
        h = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, h * 2), [0, h])[1]
        tf.identity(tf.function(lambda h: tf.stop_gradient(h) + 1, autograph=False)(h), "y")
    recipe = """
        strip_unused_nodes(name=x, type_for_name=float, shape_for_name="2") \\
        remove_nodes(op=Identity op=StopGradient) remove_control_dependencies obfuscate_names"""
    ours = transform(graph.as_graph_def(), recipe, "x,flag")

    assert not ops(ours)["StopGradient"] and ops(ours)["Placeholder"] == 2
    for flag, expected in ((True, [57, 65]), (False, [9, 17])):
        assert run_graph(ours, "y:0", {"x:0": [1, 2], "flag:0": flag}).tolist() == expected


@pytest.mark.parametrize(
    ("recipe", "status", "message"),
    [
        ("quantize_nodes", 2, "'quantize_nodes' is not supported. Quantize with TFLite"),
        ("fold_constant", 2, "Did you mean 'fold_constants'"),
        ("rename_node(old_node_name=y, new_node_name=x)", 3, "would no longer work"),
        ("rename_node(old_node_name=Negs, new_node_name=z)", 3, "Did you mean 'Neg'"),
        ("remove_nodes", 2, "needs the parameter 'op'"),
        ("round_weights(num_steps=many)", 2, "cannot take num_steps=many"),
        ("strip_unused_nodes(shape=1,9)", 2, "Expected a parameter of strip_unused_nodes at '9'"),
        ("remove_attribute(attribute_name=strides)", 3, "would no longer work"),
    ],
)
def test_what_cannot_be_done_is_refused(transform, recipe, status, message):
    assert message in transform(NETWORK, recipe, status=status)


def test_ignore_errors_leaves_a_failing_transform_out(transform):
    ours = transform(
        NETWORK, "remove_attribute(attribute_name=T, ignore_errors=true) remove_device"
    )
    assert ours == transform(NETWORK, "remove_device")


def test_the_flag_and_not_the_name_chooses_text(cli, tmp_path):
    (tmp_path / "in").write_bytes(NETWORK.SerializeToString())
    flags = [
        f"--in_graph={tmp_path / 'in'}",
        f"--out_graph={tmp_path / 'out'}",
        "--transforms=remove_device",
    ]
    for flag, is_text in (("--output_as_text", True), ("--output_as_text=false", False)):
        assert cli("transform_graph", *flags, flag)[0] == 0
        assert (tmp_path / "out").read_bytes().startswith(b"node {") == is_text


@pytest.mark.parametrize("recipe", RECIPES)
@corpus.each(kind="graph_def", run="plain")
def test_the_corpus(transform, entry, recipe):
    if "frozen" not in entry["features"]:
        pytest.skip("it has no weights")
    message = gr.load(corpus.path(entry)).to_proto()
    ends = [
        ",".join(name.removesuffix(":0") for name in entry[side]) for side in ("inputs", "outputs")
    ]
    theirs, ours = (
        old_tool(message, RECIPES[recipe], *ends),
        transform(message, RECIPES[recipe], *ends),
    )
    assert ours.ByteSize() <= 1.1 * theirs.ByteSize()
    if recipe != "deployment":  # We fold more batch norms, and so have other weights to round.
        folding, _, rounding = RECIPES[recipe].rpartition(" ")
        theirs = old_tool(transform(message, folding, *ends), rounding, *ends)
    for fetches, feeds in corpus.calls(entry).values():
        expected, actual = (run_graph(each, fetches, feeds) for each in (theirs, ours))
        assert_same_values(expected, actual, rtol=1e-4, atol=1e-5)


def test_a_constant_that_xla_compiles_is_not_quantized():
    def build():
        shift = tf.function(lambda x: x + IMAGE, jit_compile=True, autograph=False)
        tf.add(shift(placeholder("x", shape=IMAGE.shape)), IMAGE, name="y")

    after = gr.rewrite(graph_def(build), "quantize_weights(minimum_size=4)", outputs=["y"])

    assert ops(after)["Dequantize"] == 1
    np.testing.assert_allclose(run_graph(after, "y:0", {"x:0": -IMAGE}), IMAGE, atol=0.03)


def test_an_input_keeps_its_default():
    before = graph_def(lambda: tf.negative(v1.placeholder_with_default(3.0, [], "rate"), "y"))

    assert run_graph(gr.rewrite(before, "strip_unused_nodes"), "y:0", {}) == -3


def test_a_stripped_input_of_another_size_is_not_answered_wrongly():
    def build():
        frames = tf.abs(v1.placeholder(tf.float32, [1, 6]), "frames")
        tf.divide(tf.reduce_sum(frames), 6.0, "y")

    ends = {"inputs": ["frames"], "outputs": ["y"]}
    with pytest.raises(gr.UsageError, match="6 in the RealDiv 'y'"):
        gr.rewrite(graph_def(build), "strip_unused_nodes(shape=[1, 4])", **ends)
    with pytest.raises(gr.UsageError, match="cannot get the shape"):
        gr.rewrite(graph_def(build), "strip_unused_nodes(shapes={'frames': [4]})", **ends)
    after = gr.rewrite(
        graph_def(build), "strip_unused_nodes(shape=[1, 4], constants='follow')", **ends
    )
    assert run_graph(after, "y:0", {"frames:0": [[1, 2, 3, 6]]}) == 3
