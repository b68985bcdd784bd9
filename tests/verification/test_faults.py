"""Faults planted in models, and models that must never pass for equal."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import graphrewrite as gr
from tests.support import corpus
from tests.support.verifying import export, graph, graph_def, placeholder, v1

SESSION, OBJECTS = "Session", "tf.saved_model.load"


def dense(path, weights):
    kernel = tf.Variable(weights)
    serve = (lambda x: {"y": tf.tanh(x @ kernel) * 2.0}, tf.TensorSpec([None, 30], name="x"))
    return export(path, {"serve": serve}, kernel=kernel)


@pytest.fixture(scope="module")
def weights():
    return np.random.default_rng(0).standard_normal((30, 30)).astype(np.float32) / 6


@pytest.fixture(scope="module")
def original(tmp_path_factory, weights):
    return dense(tmp_path_factory.mktemp("dense") / "model", weights)


def with_message_edited(source, target, edit):
    shutil.copytree(source, target)
    message = saved_model_pb2.SavedModel.FromString((source / "saved_model.pb").read_bytes())
    edit(message.meta_graphs[0])
    (target / "saved_model.pb").write_bytes(message.SerializeToString())
    return target


def wrong_under(result):
    return [each.loader for each in result.comparisons if each.outcome == "different"]


def test_a_model_equals_itself_through_both_loaders(original):
    result = gr.verify(original, original)
    assert result
    rows = [(each.name, each.loader, each.max_absolute_error) for each in result.comparisons]
    assert rows == [("serve/y", SESSION, 0), ("serve/y", OBJECTS, 0)]


def test_one_changed_weight(original, weights, tmp_path):
    changed = weights.copy()
    changed[17, 4] += 0.002
    result = gr.verify(original, dense(tmp_path / "b", changed))
    assert wrong_under(result) == [SESSION, OBJECTS]
    assert 1e-4 < result.comparisons[0].max_absolute_error < 0.05


def test_a_change_in_only_the_top_graph(original, tmp_path):
    def negate_input(meta):
        name = meta.signature_def["serve"].inputs["x"].name.removesuffix(":0")
        (call,) = (node for node in meta.graph_def.node if name in node.input)
        call.input[0] = "negated"
        meta.graph_def.node.add(name="negated", op="Neg", input=[name]).attr["T"].type = 1

    edited = with_message_edited(original, tmp_path / "b", negate_input)
    assert wrong_under(gr.verify(original, edited)) == [SESSION]


def test_a_change_in_only_the_function_that_the_object_graph_names(original, tmp_path):
    def negate_result(meta):
        library = meta.graph_def.library.function
        (wrapper,) = (f for f in library if "signature_wrapper" in f.signature.name)
        library.append(wrapper)
        library[-1].signature.name = "unchanged_1"
        for node in meta.graph_def.node:
            if "f" in node.attr and node.attr["f"].func.name == wrapper.signature.name:
                node.attr["f"].func.name = "unchanged_1"
        ((key, result),) = wrapper.ret.items()
        wrapper.node_def.add(name="negated", op="Neg", input=[result]).attr["T"].type = 1
        wrapper.ret[key] = "negated:y:0"

    edited = with_message_edited(original, tmp_path / "b", negate_result)
    assert wrong_under(gr.verify(original, edited)) == [OBJECTS]


def test_a_loader_that_rejects_only_b_is_a_difference_and_one_that_rejects_a_is_left_out(
    original, tmp_path
):
    def add_a_dead_function(meta):
        function = meta.graph_def.library.function.add()
        function.signature.name = "dead"
        function.node_def.add(name="n", op="NoSuchOp")

    picky = with_message_edited(original, tmp_path / "b", add_a_dead_function)
    [difference] = gr.verify(original, picky).differences
    assert difference.startswith(f"Only B fails: {OBJECTS} rejects it")
    result = gr.verify(picky, original)
    assert result
    assert result.notes[0].startswith(f"Left out {OBJECTS}, which rejects A")


def rename_output(meta):
    outputs = meta.signature_def["serve"].outputs
    outputs["z"].CopyFrom(outputs["y"])
    del outputs["y"]


def rename_signature(meta):
    meta.signature_def["predict"].CopyFrom(meta.signature_def["serve"])
    del meta.signature_def["serve"]


def fix_the_batch(meta):
    meta.signature_def["serve"].inputs["x"].tensor_shape.dim[0].size = 1


def give_a_default(meta):
    meta.signature_def["serve"].defaults["x"].CopyFrom(tf.make_tensor_proto(1.5))


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (rename_output, "The output 'y' of signature 'serve' is named 'z' in B"),
        (rename_signature, "The signature 'serve' is named 'predict' in B"),
        (lambda meta: meta.signature_def.pop("serve"), "B lacks the signature 'serve'"),
        (lambda meta: meta.meta_info_def.tags.append("gpu"), "The tags changed"),
        (give_a_default, "to float32[?,30] with the default {dtype: DT_FLOAT"),
        (fix_the_batch, "changed from float32[?,30] to float32[1,30]"),
    ],
)
def test_a_changed_interface(original, tmp_path, edit, difference):
    [found] = gr.verify(original, with_message_edited(original, tmp_path / "b", edit)).differences
    assert difference in found


def test_a_renamed_output_of_a_graph(tmp_path):
    message = graph_def(placeholder)
    (tmp_path / "a.pb").write_bytes(message.SerializeToString())
    message.node[-1].name = "z"
    (tmp_path / "b.pb").write_bytes(message.SerializeToString())
    result = gr.verify(tmp_path / "a.pb", tmp_path / "b.pb", outputs="y")
    assert result.differences == ("The output 'y:0' of the graph is named 'z:0' in B",)


@pytest.mark.parametrize("shown_by", ["the next call", "another signature", "no output"])
def test_a_dropped_variable_update(tmp_path, shown_by):
    def model(name, updates):
        total = tf.Variable(1.0)

        def add(x):
            before = total.read_value()
            if updates:
                total.assign_add(x)
            return before if shown_by == "the next call" else -x

        signatures = {"add": (add, tf.TensorSpec([]))}
        if shown_by == "another signature":
            signatures["clear"] = (lambda: total.assign(0.0),)
            signatures["read"] = (lambda: total.read_value(),)
        return export(tmp_path / name, signatures, total=total)

    a = model("a", updates=True)
    assert gr.verify(a, a)
    expected = {SESSION} if shown_by == "no output" else {SESSION, OBJECTS}
    assert set(wrong_under(gr.verify(a, model("b", updates=False)))) == expected


@pytest.mark.parametrize("resource", [False, True])
def test_a_dropped_update_in_a_graph_that_no_longer_uses_the_variable(resource):
    def build(updates):
        total, x = v1.get_variable("total", initializer=1.0, use_resource=resource), placeholder()
        with tf.control_dependencies([total.assign_add(x[0, 0])] if updates else []):
            return -x

    [difference] = gr.verify(graph(build, True), graph(build, False)).differences
    assert difference.startswith("variable total")


def test_tiny_outputs_cannot_pass_by_being_tiny():
    a, b = (graph(lambda k=k: placeholder() * k) for k in (1e-20, 1.01e-20))
    assert gr.verify(a, b).outcome == "different"
    assert gr.verify(a, b, rtol=0.02)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: placeholder() * np.nan, "y:0 is all NaN"),
        (lambda: placeholder()[:, :0], "y:0 is empty"),
        (lambda: placeholder() + tf.random.uniform([]), "y:0 differs between two runs of A"),
        (lambda: tf.debugging.check_numerics(placeholder() / 0, "never"), "A cannot run"),
        (lambda: tf.raw_ops.EmptyTensorMap(), "is a variant, and cannot be compared"),
    ],
)
def test_what_never_counts_as_equal(build, reason):
    model = graph(build)
    result = gr.verify(model, model)
    assert result.outcome == "unverified"
    assert reason in result.obstacles[0]


def test_rounding_is_no_difference_even_where_the_model_amplifies_it():
    def build(scale):
        return tf.sin(placeholder(shape=[None, 50]) * np.float32(scale))

    a, last_bit = graph(build, 900), np.nextafter(np.float32(900), np.float32(1000))
    result = gr.verify(a, graph(build, last_bit))
    assert result
    assert "rounding noise of A itself" in result.notes[0]
    assert gr.verify(a, graph(build, last_bit), rtol=1e-4).outcome == "different"
    assert gr.verify(a, graph(build, 900.01)).outcome == "different"


def test_seeded_randomness_repeats_from_a_fresh_load():
    a, b = (graph(lambda s=s: tf.random.uniform([4], seed=s)) for s in (1, 2))
    assert gr.verify(a, a)
    assert gr.verify(a, b).outcome == "different"


def test_a_call_that_fails_only_in_b():
    a, b = graph(placeholder), graph(lambda: tf.ensure_shape(placeholder(), [2, 3]))
    assert gr.verify(a, b).differences[0].startswith("Only B fails")


def test_feeds_replace_generated_inputs_and_may_be_partial():
    def build(k):
        x, training = placeholder(), placeholder(tf.bool, [], "training")
        return tf.cond(
            training, lambda: x + tf.random.uniform([]), lambda: tf.where(tf.equal(x * x, 49), k, x)
        )

    a, b = graph(build, 1.0), graph(build, 2.0)
    assert gr.verify(a, a).outcome == "unverified"
    partial = gr.verify(a, b, feeds={"training": False})
    assert partial
    assert len(partial.unreached_branches) == 1
    assert gr.verify(a, b, feeds={"training": False, "x": [[7, 0, 0]]}).outcome == "different"


def test_an_input_with_a_default_is_both_fed_and_left_out():
    def build(default, k):
        return k * v1.placeholder_with_default(default, [])

    assert gr.verify(graph(build, 0.0, 2.0), graph(build, 0.0, 3.0)).outcome == "different"
    assert gr.verify(graph(build, 1.0, 2.0), graph(build, 5.0, 2.0)).outcome == "different"


def test_the_default_of_a_signature_input_is_compared_and_spares_dropout(tmp_path):
    def model(name, default, rate):
        with tf.Graph().as_default(), v1.Session() as session:
            x, training = placeholder(), v1.placeholder_with_default(default, [])
            y = tf.cond(training, lambda: tf.nn.dropout(-x, rate), lambda: x)
            inputs = {"x": x, "training": training}
            v1.saved_model.simple_save(session, str(tmp_path / name), inputs, {"y": y})
        return tmp_path / name

    assert gr.verify(model("a", False, 0), model("b", True, 0)).outcome == "different"
    random = model("c", False, 0.5)
    result = gr.verify(random, random)
    assert result
    assert "'training' kept the default" in result.notes


@pytest.mark.parametrize("resource", [False, True])
def test_a_meta_graph_with_and_without_its_checkpoint(tmp_path, resource):
    def checkpoint(name, op):
        with tf.Graph().as_default(), v1.Session() as session:
            kernel = v1.get_variable("kernel", [3, 2], use_resource=resource)
            op(placeholder() @ kernel, name="y")
            session.run(kernel.initializer)
            return v1.train.Saver().save(session, str(tmp_path / name / "model")) + ".meta"

    a, b, c = checkpoint("a", tf.sin), checkpoint("b", tf.sin), checkpoint("c", tf.cos)
    assert gr.verify(a, a, outputs="y")
    assert gr.verify(a, b, outputs="y").outcome == "different"
    for path in [*tmp_path.glob("*/model.index"), *tmp_path.glob("*/model.data*")]:
        path.unlink()
    result = gr.verify(a, b, outputs="y")
    assert result
    assert "seeded values" in result.notes[0]
    assert gr.verify(a, c, outputs="y").outcome == "different"


def test_a_saved_model_against_its_graph_file(tmp_path):
    a = export(tmp_path / "a", {"serve": (lambda x: x * 3, tf.TensorSpec([None]))})
    gr.save(gr.load(a), tmp_path / "b.pb", format="graph_def")
    assert gr.verify(a, tmp_path / "b.pb")


def test_a_saved_model_without_signatures_is_not_judged_by_its_variables(tmp_path):
    model = export(tmp_path / "a", {}, kernel=tf.Variable(1.0))
    assert "A has no signature" in gr.verify(model, model).obstacles[0]


def on(device):
    x = placeholder()
    with tf.device(device):
        return x * 2


@pytest.mark.parametrize("device", ["/cpu:3", "/gpu:7", "/job:ps/task:1"])
def test_absent_devices_are_covered(device):
    model = graph(on, device)
    result = gr.verify(model, model)
    assert result
    assert bool(result.notes) == (device != "/cpu:3")


def test_b_may_not_need_soft_placement_where_a_did_not():
    assert gr.verify(graph(on, ""), graph(on, "/gpu:7")).outcome == "different"


@pytest.mark.parametrize(
    "name", ["serving-counter", "serving-session-bundle-tf012", "kws-gru", "tfx-taxi-keras"]
)
def test_real_models_equal_themselves(name):
    model = corpus.load(corpus.named(name))
    result = gr.verify(model, model)
    assert result, str(result)
