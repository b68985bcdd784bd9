"""`check --target=serving`. Each fix that it names is tried."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.serving import write_warmup
from tests.support.verifying import worker  # noqa: F401

v1 = tf.compat.v1
X = tf.TensorSpec([None, 4], name="x")


def found(model):
    return {(o.severity, o.message, o.fix) for o in gr.check(model, target="serving").obstacles}


def assert_finds(model, severity, words, fix=""):
    ((actual, message, actual_fix),) = found(model)
    assert (actual, actual_fix) == (severity, fix) and words in message


def assert_fixed(source, severity, words, fix):
    assert_finds(source, severity, words, fix)
    assert not found(rewritten(source, fix.replace("VALUE", "1.0"))[0])


def export_tf1(folder, build, tags=("serve",), method="predict"):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = (
            {key: v1.saved_model.build_tensor_info(t) for key, t in side.items()}
            for side in build()
        )
        signature = v1.saved_model.build_signature_def(
            inputs, outputs, f"tensorflow/serving/{method}"
        )
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, tags, {"serving_default": signature})
        builder.save()
    return folder


def doubling():
    x = placeholder("x", shape=[None, 4])
    return {"x": x}, {"y": x * 2}


def test_a_plain_keras_model_passes(cli, tmp_path):
    layers = [tf.keras.Input((3, 4)), tf.keras.layers.GRU(2), tf.keras.layers.Dense(1)]
    tf.keras.Sequential(layers).export(tmp_path / "in", verbose=False)
    status, out, _ = cli("check", tmp_path / "in", "--target=serving")
    assert (status, out) == (0, "Target serving: no blockers.\n")


def test_xla_is_mentioned_by_check_serve_and_inspect(tmp_path):
    compiled = tf.function(tf.tanh, jit_compile=True, autograph=False)
    source = export(tmp_path / "in", lambda x: compiled(x), X)
    flag = "--xla_cpu_compilation_enabled=true"
    assert flag in str(gr.run(gr.load(source), "serve")) and flag in str(gr.inspect(source))
    assert_fixed(source, "error", flag, "strip_xla")
    assert flag not in str(gr.run(gr.load(source), "strip_xla,serve"))


def test_what_is_no_export_for_the_server(tmp_path):
    assert_finds(gr.from_proto(graph_def(doubling)), "error", "--output_format=saved_model")
    tagged = export_tf1(tmp_path / "in", doubling, ["serve", "gpu"])
    assert_finds(tagged, "error", "--saved_model_tags=gpu,serve", "set_tags(tags=['serve'])")


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("CaseFoldUTF8", None),
        ("TFText>Utf8Binarize", None),
        ("Addons>Gelu", "does not have the op Addons>Gelu"),
        ("TestStringOutput", "does not have the op"),  # The wheel registers it.
        ("PyFunc", "calls Python"),
    ],
)
def test_ops_that_the_server_links(op, words, tmp_path):
    def build():
        x = placeholder("x", shape=[None])
        return {"x": x}, {"y": v1.py_func(np.abs, [x], tf.float32, name="y")}

    message = gr.load(export_tf1(tmp_path / "in", build)).to_proto()
    (node,) = (node for node in message.meta_graphs[0].graph_def.node if node.name == "y")
    if op != node.op:
        node.op = op
        node.ClearField("attr")
    if words:
        assert_finds(gr.from_proto(message), "error", words)
    else:
        assert gr.check(gr.from_proto(message), target="serving")


def test_a_file_outside_the_model(tmp_path):
    (tmp_path / "note").write_text("a")
    spec = tf.TensorSpec([None], tf.string)
    source = export(tmp_path / "in", lambda x: x + tf.io.read_file(str(tmp_path / "note")), spec)
    assert gr.check(source)
    assert_finds(source, "error", "outside the model", "bundle_assets(folder='FOLDER')")


def test_a_warm_up_request_that_fits_and_fails(tmp_path):
    source = export(tmp_path / "in", lambda x: tf.gather([1.0, 2.0], tf.cast(x, tf.int32)), X)
    write_warmup(source, [warmup.predict_log("", {"x": gr.Tensor(np.full((1, 4), 9, "f"))})])
    assert gr.check(source)
    assert_fixed(source, "error", "a warm-up request fails", "add_warmup")
    write_warmup(source, [warmup.predict_log("gone", {})])
    assert_finds(source, "error", "--enable_model_warmup=false", "add_warmup")


WITHOUT_Z = "extract(outputs=['y'])"


@pytest.mark.parametrize(
    ("z", "words"),
    [
        (lambda x: tf.RaggedTensor.from_tensor(x), "Predict cannot return 'z'"),
        (lambda x: tf.ones([3, 2]), "'z' does not have the batch"),
        (lambda x: tf.reduce_sum(x), "'z' does not have the batch"),
        (lambda x: tf.transpose(x), "'z' does not have the batch"),
        (lambda x: tf.reshape(x, [-1]), "'z' does not have the batch"),
    ],
)
def test_outputs_that_stop_requests(z, words, tmp_path):
    source = export(tmp_path / "in", lambda x: {"y": x * 2, "z": z(x)}, X)
    assert_fixed(source, "error", words, WITHOUT_Z)


def test_inputs_that_stop_batching(tmp_path):
    def times(name, shape):
        return export(tmp_path / name, lambda x, k: x * k, X, tf.TensorSpec(shape, name="k"))

    assert_fixed(times("scalar", []), "error", "'k' has no", "bind_inputs(values={'k': VALUE})")
    assert_finds(times("vector", [4]), "error", "do not share a first axis")
    assert_finds(times("ragged", [None, None]), "warning", "pad_variable_length_inputs")


def test_a_batch_of_one_counts_only_if_the_graph_holds_it(tmp_path):
    one = tf.TensorSpec([1, 4], name="x")
    assert not found(export(tmp_path / "free", lambda x: x * 2, one))
    source = export(tmp_path / "in", lambda x: tf.reshape(x, [1, 2, 2]), one)
    assert_fixed(source, "warning", "takes batches of 1", "free_batch")


def test_what_clients_would_share(tmp_path):
    mixing = export(tmp_path / "mixing", lambda x: x - tf.reduce_mean(x, 0), X)
    assert_finds(mixing, "warning", "the Mean 'Mean' works across the batch")
    count = tf.Variable(0.0, name="count")
    counting = export(tmp_path / "counting", lambda x: x + count.assign_add(1), X, count=count)
    assert_finds(counting, "warning", "it updates 'count'", "expose_state")


def test_what_only_some_apis_refuse(tmp_path):
    half = export(tmp_path / "half", lambda x: tf.cast(x, tf.float16), X)
    assert_finds(half, "warning", "REST cannot carry 'output_0'")

    def classify():
        x = placeholder("x", tf.string, [None])
        return {"inputs": x}, {"scores": tf.strings.to_number(x)}

    source = export_tf1(tmp_path / "in", classify, method="classify")
    assert_finds(source, "warning", "Classify refuses 'scores'")
