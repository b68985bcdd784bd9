import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.loaders import run_saved_model
from tests.support.sequence_models import export, keras_version, ops, reasons, rewritten
from tests.support.verifying import worker  # noqa: F401


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    keras = keras_version(3)
    x = keras.Input((5,), dtype="int32", name="x")
    y = keras.layers.GRU(4)(keras.layers.Embedding(9, 3, mask_zero=True)(x))
    return export(keras, x, keras.layers.Dense(2)(y), tmp_path_factory.mktemp("xla") / "model")


FEEDS = [{"x": np.array([[1, 0, 8, 2, 0], [3, 3, 3, 3, 3]])}]


def compiled_ops(model):
    marked = [f for f in model.functions.values() if f.attrs.get("_XlaMustCompile")]
    return {node.op for function in marked for node in function}


def test_a_loop_that_was_rebuilt_for_a_cpu_compiles(tmp_path):
    keras = keras_version(2)
    x = keras.Input((30, 3), name="x")
    y = keras.layers.GRU(4, bias_initializer="ones")(x)
    source, feeds = export(keras, x, y, tmp_path / "model"), [{"x": np.ones((2, 30, 3))}]

    _, report = rewritten(source, "serve(device='CPU'),compile_with_xla", feeds)

    assert report.passes[-1].changed


@pytest.mark.parametrize("preset", ["serve", "serve(device='CPU')"])
def test_a_rebuilt_loop_runs_sequences_shorter_than_its_rounds(preset, tmp_path):
    keras = keras_version(2)
    x = keras.Input((None, 3), name="x")
    y = keras.layers.SimpleRNN(4, bias_initializer="ones", return_sequences=True)(x)
    dice = np.random.default_rng(0)
    feeds = [{"x": dice.normal(size=(2, length, 3))} for length in (1, 3, 11)]

    _, report = rewritten(export(keras, x, y, tmp_path / "m"), f"{preset},compile_with_xla", feeds)

    assert report.passes[-1].changed and not reasons(report, "compile_with_xla")


def test_a_served_signature_is_compiled_except_for_its_embedding(tagger):
    model, report = rewritten(tagger, "serve,compile_with_xla", FEEDS)

    assert {"StatelessWhile", "BiasAdd"} <= compiled_ops(model)
    [warning] = report.passes[-1].warnings
    assert "--xla_cpu_compilation_enabled=true" in warning
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        run_saved_model(tagger.with_name("model.out"), [("serving_default", {"x": [[9] * 5]})])
    gr.run(model, "strip_xla")
    assert not compiled_ops(model)


def test_calls_without_clusters_run_in_every_loader(tagger):
    model, _ = rewritten(tagger, "serve,compile_with_xla(form_clusters=False)", FEEDS)

    assert any(node.attrs.get("_XlaMustCompile") for node in model.graph)


def test_only_the_loop_of_an_export_is_compiled(tagger):
    model, _ = rewritten(tagger, "compile_with_xla(loops=['*'])", FEEDS, loaders=["v2", "cc"])

    assert "While" in compiled_ops(model)
    assert "MatMul" not in compiled_ops(model)


def test_an_unknown_signature_is_refused(tagger):
    with pytest.raises(gr.Error, match="no signature 'serving_defualt'"):
        gr.run(gr.load(tagger), "compile_with_xla(signatures=['serving_defualt'])")


def two_products_around_a_string():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], name="x")
        text = tf.as_string(tf.round(x @ tf.ones([2, 2])))
        tf.identity(tf.strings.to_number(text) @ tf.ones([2, 2]) + x, name="y")
    return graph.as_graph_def()


def test_contract_and_clusters_around_what_xla_lacks():
    model = assert_pass_contract(two_products_around_a_string(), "compile_with_xla", outputs=["y"])

    assert [node.op for node in model.graph].count("PartitionedCall") == 2
    assert "AsString" not in compiled_ops(model)


def test_one_region_is_compiled_without_a_cluster_around_it():
    passes = "compile_with_xla(regions=[0], form_clusters=False)"
    model = gr.from_proto(two_products_around_a_string(), outputs=["y"])

    (report,) = gr.run(model, passes).passes

    [call] = model.graph.find("PartitionedCall")
    assert call.attrs["_XlaMustCompile"] and len(list(model.graph.find("MatMul"))) == 1
    assert report.counts["regions"] == 2
    assert gr.verify(gr.from_proto(two_products_around_a_string(), outputs=["y"]), model)


def test_outputs_are_compiled_and_keep_their_names():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], name="x")
        logits = tf.matmul(x, [[1.0, 2.0], [3.0, 5.0]], name="logits")
        with tf.control_dependencies([logits]):
            tf.nn.softmax(logits, name="scores")
    outputs = ["logits", "scores"]

    model = assert_pass_contract(graph.as_graph_def(), "compile_with_xla", outputs=outputs)

    assert {"MatMul", "Softmax"} <= compiled_ops(model)
    assert {value.node.op for value in model.outputs} == {"Identity"}


def test_an_unknown_region_is_refused():
    model = gr.from_proto(two_products_around_a_string(), outputs=["y"])
    with pytest.raises(gr.UsageError, match="no region 2: the model has 2 regions"):
        gr.run(model, "compile_with_xla(regions=[2])")


def test_excepted_ops_stay_outside():
    model = gr.from_proto(two_products_around_a_string(), outputs=["y"])
    gr.run(model, "compile_with_xla(except_ops=['AddV2'])")
    assert {"MatMul", "AddV2"} & compiled_ops(model) == {"MatMul"}


def test_a_signature_does_not_come_to_need_the_inputs_of_another(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, z = (tf.compat.v1.placeholder(tf.float32, [None, 2]) for _ in range(2))
        shared = x @ tf.ones([2, 2])
        define = tf.compat.v1.saved_model.predict_signature_def
        signatures = {
            "serving_default": define({"x": x}, {"y": tf.identity(shared)}),
            "both": define({"x": x, "z": z}, {"y": tf.identity((shared + z) @ tf.ones([2, 2]))}),
        }
        builder = tf.compat.v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()

    passes, feeds = "compile_with_xla(signatures=['both'])", [{"x": np.ones((1, 2))}]
    model, _ = rewritten(tmp_path / "model", passes, feeds, loaders=["session"])

    assert "MatMul" not in [node.op for node in model.graph]


def test_block_lstm_gets_a_reason():
    with tf.Graph().as_default() as graph:
        x, h, peephole = tf.zeros([1, 1, 1]), tf.zeros([1, 1]), tf.zeros([1])
        states = {"cs_prev": h, "h_prev": h, "wci": peephole, "wcf": peephole, "wco": peephole}
        lstm = tf.raw_ops.BlockLSTMV2(
            seq_len_max=1, x=x, w=tf.zeros([2, 4]), b=tf.zeros([4]), **states
        )
        tf.identity(lstm[6], name="y")
    model = gr.from_proto(graph.as_graph_def(), outputs=["y"])

    report = gr.run(model, "compile_with_xla")

    assert reasons(report, "compile_with_xla") == {"XLA has no kernel for this BlockLSTMV2"}
    assert "PartitionedCall" not in ops(model)


def test_a_loop_that_xla_turns_out_not_to_compile_stays():
    def step(i, total):
        return i + 1, total + tf.reduce_sum(tf.range(i + 1))

    with tf.Graph().as_default() as graph:
        n = tf.compat.v1.placeholder(tf.int32, [], name="n")
        tf.identity(tf.while_loop(lambda i, _: i < n % 4 + 2, step, (0, 0))[1], name="y")
    model = gr.from_proto(graph.as_graph_def(), outputs=["y"])

    (report,) = gr.run(model, "compile_with_xla").passes

    assert not report.changed
    assert "XLA then fails" in report.warnings[0]


def test_a_loop_whose_variable_changes_its_shape_gets_a_reason():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 2], name="x")
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 2]))
        loop = tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, -x), (0, x[:1]), shapes)
        tf.identity(loop[1], name="y")

    report = gr.run(gr.from_proto(graph.as_graph_def(), outputs=["y"]), "compile_with_xla")

    assert reasons(report, "compile_with_xla") == {"a variable of its loop changes its shape"}


def test_a_loop_with_a_stride_stays_since_xla_would_miscount_it():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [], name="x")
        tf.identity(tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 2, y + 1), (0, x))[1], "y")

    report = gr.run(gr.from_proto(graph.as_graph_def(), outputs=["y"]), "compile_with_xla")

    (reason,) = reasons(report, "compile_with_xla")
    assert not report.changed and "miscount" in reason


def test_a_loop_with_a_lookup_stays_since_xla_would_clamp_its_ids():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.int32, [], name="x")
        step = lambda i, at: (i + 1, tf.gather([1, 2, 0], at))  # noqa: E731
        tf.identity(tf.while_loop(lambda i, _: i < 2, step, (0, x))[1], name="y")

    report = gr.run(gr.from_proto(graph.as_graph_def(), outputs=["y"]), "compile_with_xla")

    (reason,) = reasons(report, "compile_with_xla")
    assert not report.changed and "clamps" in reason


def test_a_case_that_takes_a_variable_stays_outside():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 2], name="x")
        index = tf.compat.v1.placeholder(tf.int32, [], name="index")
        weights = tf.Variable(tf.eye(2))
        tf.identity(tf.switch_case(index, [lambda: x @ weights, lambda: x]), name="y")

    report = gr.run(gr.from_proto(graph.as_graph_def(), outputs=["y"]), "compile_with_xla")

    assert "a Case that takes a variable" in str(report)


def test_a_loop_stays_if_its_variable_is_on_a_device_that_the_trial_lacks():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:1"):
            scale = tf.Variable(2.0)
        x = tf.compat.v1.placeholder(tf.float32, [], name="x")
        tf.identity(tf.while_loop(lambda x: x < 9, lambda x: [x * scale], [x])[0], name="y")
    model = gr.from_proto(graph.as_graph_def(), outputs=["y"])

    report = gr.run(model, "compile_with_xla")

    assert not compiled_ops(model)
    assert "a variable from another device" in " ".join(reasons(report, "compile_with_xla"))
