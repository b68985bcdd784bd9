import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.core.module import checkpoint_of
from tests.support.graphs import export, model_of, nodes_of, placeholder, reasons, rewritten
from tests.support.loaders import (
    LOADERS,
    assert_same_results,
    assert_same_values,
    run_graph,
    run_saved_model,
)
from tests.support.tf1 import export_v1, switch_and_merge, v1

X = tf.TensorSpec([2], tf.float32, name="x")
TWICE = [("serving_default", {"x": [1.0, 2.0]}), ("serving_default", {"x": [-3.0, 0.5]})]
LARGE = np.arange(2**15, dtype=np.float32).reshape(-1, 2)
both_kinds = pytest.mark.parametrize("use_resource", [False, True], ids=["ref", "resource"])


def frozen(source, calls=TWICE, **settings):
    """The frozen model and the report, once all three loaders agree with the original."""
    target, report = rewritten(source, "freeze_variables")
    assert_same_results(source, target, calls, **settings)
    model = gr.load(target)
    assert not gr.run(model, "freeze_variables").passes[0].counts  # It drops the object graph.
    assert not gr.run(model, "freeze_variables").passes[0].changed
    return model, report


def variables(model):
    return [node.name for node in nodes_of(model, "VarHandleOp", "VariableV2")]


def test_variables_are_frozen_through_calls_branches_loops_and_gathers(tmp_path):
    table = tf.Variable(np.arange(12, dtype=np.float32).reshape(2, 3, 2))
    scale, other = tf.Variable([2.0, 3.0]), tf.Variable([5.0, 7.0, 11.0])
    slot = tf.Variable(1.0)

    @tf.function(autograph=False)
    def total(variable):
        return tf.reduce_sum(variable) * tf.cast(tf.shape(variable)[0], tf.float32)

    def step(i, y):
        row = tf.reduce_sum(tf.gather(table, [i, 0], batch_dims=1), 0) + table.gather_nd([1, i])
        return i + 1, tf.cond(y[0] > 0, lambda: y * scale, lambda: y + row)

    def f(x):
        size = tf.raw_ops.VariableShape(input=other.handle)[0]
        y = tf.while_loop(lambda i, _: i < size, step, [0, x])[1] + total(scale) + total(other)
        return tf.where(other.is_initialized(), y, x)

    source = export(tmp_path / "m", f, X, weights=[table, scale, other, slot])
    model, report = frozen(source)

    assert not variables(model)
    assert not nodes_of(model, "ResourceGather", "ResourceGatherNd", "RestoreV2", "SaveV2")
    assert nodes_of(model, "While", "StatelessWhile") and nodes_of(model, "GatherV2")
    assert checkpoint_of(model).is_empty
    assert "object graph" in report.passes[0].warnings[0]


def test_a_variable_that_a_signature_writes_stays_and_is_restored(tmp_path):
    count, weight = tf.Variable(0.0, name="count"), tf.Variable(3.0)
    count.assign(40.0)
    source = export(
        tmp_path / "m", lambda x: x * weight + count.assign_add(1.0), X, v=[count, weight]
    )

    model, report = frozen(source)

    assert variables(model) == ["count"]
    assert "AssignAddVariableOp" in reasons(report)["count"]
    assert len(checkpoint_of(model).keys()) == 1


def test_tables_assets_and_mutable_tables_keep_working(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    fixed = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    mutable, unused = (
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0) for _ in "ab"
    )
    mutable.insert(tf.constant(2, tf.int64), 7.0)
    weight = tf.Variable([2.0, 3.0])

    def f(x):
        key = fixed.lookup(tf.constant("c"))
        y = x * weight + mutable.lookup(key)
        mutable.insert(key, y[0])
        return y

    source = export(tmp_path / "m", f, X, state=[fixed, mutable, unused, weight])
    model, _ = frozen(source)

    assert not [
        node for node in nodes_of(model, "VarHandleOp") if node.attrs["dtype"] is gr.DType.FLOAT32
    ]
    assert len(checkpoint_of(model).keys()) == 2  # The keys and the values of one table.


def test_a_handle_that_a_dataset_captures_stays(tmp_path):
    weight = tf.Variable(3.0, name="weight")

    def f(x):
        return tf.data.Dataset.from_tensor_slices(x).reduce(0.0, lambda a, b: a + b * weight)

    model, report = frozen(export(tmp_path / "m", f, X, v=weight))

    assert variables(model) == ["weight"]
    assert "ReduceDataset" in reasons(report)["weight"]


@both_kinds
def test_variables_in_tf1_loops_and_conds_are_frozen(tmp_path, use_resource):
    def build(x):
        table = v1.get_variable("table", initializer=[[1.0, 2], [3, 4]], use_resource=use_resource)

        def step(i, y):
            y = tf.cond(y[0] > 0, lambda: y + tf.gather(table, i), lambda: y * table[0])
            return i + 1, tf.where(v1.is_variable_initialized(table), y, -y)

        return {"serving_default": tf.while_loop(lambda i, _: i < 2, step, [0, x])[1]}

    with switch_and_merge():
        source = export_v1(tmp_path / "m", build)
    model, _ = frozen(source)

    assert not variables(model)
    assert "train" not in model.graph


@both_kinds
def test_partitioned_variables_are_frozen_or_restored_by_part(tmp_path, use_resource):
    def build(x):
        parts = v1.get_variable(
            "table", [5, 2], partitioner=v1.fixed_size_partitioner(3), use_resource=use_resource
        )
        with tf.control_dependencies([list(parts)[1].assign_add([x, x])]):
            return {"serving_default": tf.concat([part.read_value() for part in parts], 0)}

    model, _ = frozen(export_v1(tmp_path / "m", build), loaders=["session", "cc"])

    assert variables(model) == ["table/part_1"]


def test_a_write_through_an_alias_or_by_the_init_op_counts(tmp_path):
    def alias_of(name):
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=name)

    def build(x):
        a, b, c, _ = (
            v1.get_variable(n, initializer=[1.0, ord(n)], use_resource=True) for n in "abcd"
        )
        write = tf.raw_ops.AssignAddVariableOp(resource=alias_of("a"), value=x)
        v1.add_to_collection("at_load", b.assign_add([1.0, 1.0], read_value=False))
        with tf.control_dependencies([write]):
            read = tf.raw_ops.ReadVariableOp(resource=alias_of("d"), dtype=tf.float32)
            return {"serving_default": a.read_value() * b + c + read}

    model, report = frozen(export_v1(tmp_path / "m", build), loaders=["session", "cc"])

    assert {node.attrs["shared_name"] for node in nodes_of(model, "VarHandleOp")} == {"a", "b"}
    assert "writes it" in reasons(report)["a"] and "writes it" in reasons(report)["b"]


def test_a_handle_that_is_an_output_stays(tmp_path):
    def build(x):
        weight = v1.get_variable("weight", [2], use_resource=True)
        return {"serving_default": x * weight, "handle": tf.identity(weight.handle)}

    model, report = frozen(export_v1(tmp_path / "m", build), loaders=["session"])

    assert variables(model) == ["weight"]
    assert "output" in reasons(report)["weight"]


def test_other_meta_graphs_keep_their_weights(tmp_path):
    def build(x):
        return {"serving_default": x * v1.get_variable("weight", [2], use_resource=True)}

    source = export_v1(tmp_path / "m", build, tag_sets=[["serve"], ["train"]])
    model = gr.load(source, tags="serve")
    gr.run(model, "freeze_variables,store_weights(min_bytes=1)")
    gr.save(model, tmp_path / "out")

    for tags in (["serve"], ["train"]):
        assert_same_results(source, tmp_path / "out", TWICE, tags=tags)


def test_without_a_checkpoint_variables_keep_their_initializers_and_saver(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("weight", initializer=2.0)
        y = tf.multiply(placeholder("x"), weight, name="y")
        v1.train.AdamOptimizer().minimize(y)
        session.run(v1.global_variables_initializer())
        session.run(weight.assign(5.0))
        saver = v1.train.Saver()
        saver.save(session, str(tmp_path / "elsewhere"), write_meta_graph=False)
        model = gr.from_proto(saver.export_meta_graph(), outputs=["y"])

    report = gr.run(model, "serve")

    assert "no checkpoint" in reasons(report)["weight"]
    assert variables(model) == ["weight"]
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(model.to_proto())
        session.run(v1.global_variables_initializer())
        assert session.run("y:0", {"x:0": 3}) == 6
        saver.restore(session, str(tmp_path / "elsewhere"))
        assert session.run("y:0", {"x:0": 3}) == 15
        with pytest.raises(tf.errors.InvalidArgumentError, match="cannot_be_saved"):
            saver.save(session, str(tmp_path / "again"))


def test_a_frozen_checkpoint_can_become_a_graph_def(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(placeholder("x"), v1.get_variable("weight", initializer=2.0), name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    model = gr.load(tmp_path / "model.meta", outputs=["y"])

    gr.run(model, "freeze_variables")
    gr.save(model, tmp_path / "frozen.pb", format="graph_def")

    assert run_graph(gr.load(tmp_path / "frozen.pb").to_proto(), "y:0", {"x:0": 4}) == 8


def test_a_variable_of_a_bare_graph_stays():
    model = model_of(lambda: tf.identity(v1.get_variable("v", [1]), name="y"), outputs=["y"])

    report = gr.run(model, "freeze_variables")

    assert "no checkpoint" in reasons(report)["v"]
    assert "v/Assign" in model.graph


def test_a_read_that_follows_its_variable_does_not_come_to_need_a_gpu(tmp_path):
    def build(x):
        with tf.device("/cpu:0"):
            weight = v1.get_variable("weight", [2], use_resource=True)
        with tf.device("/gpu:0"):
            read = tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=tf.float32)
        return {"serving_default": x * read}

    model, _ = frozen(export_v1(tmp_path / "m", build), loaders=["session"], soft_placement=False)

    assert not variables(model)


def test_a_checkpoint_without_declared_outputs_keeps_everything_and_says_so(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(placeholder("x"), v1.get_variable("weight", initializer=2.0), name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    model = gr.load(tmp_path / "model.meta")

    report = gr.run(model, "freeze_variables")

    assert variables(model) == ["weight"]
    assert "Declare the outputs" in report.passes[0].warnings[0]


def test_a_signature_without_outputs_keeps_its_effects(tmp_path):
    module = tf.Module()
    module.count = count = tf.Variable(1.0)

    def reset(x):
        count.assign(x[0])
        return {}

    functions = {"reset": reset, "serving_default": lambda x: tf.abs(x * count + LARGE)}
    signatures = {
        key: tf.function(f, input_signature=[X], autograph=False) for key, f in functions.items()
    }
    tf.saved_model.save(module, str(tmp_path / "m"), signatures)

    target, report = rewritten(tmp_path / "m", "serve")

    calls = [TWICE[0], ("reset", {"x": [5.0, 0.0]}), TWICE[0]]
    assert_same_results(tmp_path / "m", target, calls, loaders=["v2"])
    assert variables(gr.load(target)) and report.passes[0].changed
    part, _ = rewritten(tmp_path / "m", "extract(outputs=['Abs']),serve", "part")
    assert list(gr.load(part).signatures) == ["serving_default"]


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_anonymous_tables_keep_their_contents_without_the_object_graph(tmp_path, is_saved_again):
    tables, anonymous = tf.lookup.experimental, {"experimental_is_anonymous": True}
    fillers = (tf.lookup.KeyValueTensorInitializer(["a"], [value]) for value in (1.0, 2.0))
    fixed = [tf.lookup.StaticHashTable(filler, 0.0, **anonymous) for filler in fillers]
    mutable = [
        tables.MutableHashTable(tf.string, tf.float32, 0.0, **anonymous),
        tables.DenseHashTable(tf.string, tf.float32, 0.0, "", "-", **anonymous),
    ]
    mutable[0].insert("a", 7.0)

    def f(x):
        y = tf.stack([table.lookup(tf.constant("a")) for table in (*fixed, *mutable)]) + x[0]
        for table in mutable:
            table.insert("a", y[2])
        return y

    source = export(tmp_path / "m", f, X, tables=[fixed, mutable])
    if is_saved_again:
        inner = tf.saved_model.load(str(source))
        source = export(tmp_path / "again", lambda x: inner.f(x), X, inner=inner)
    target, _ = rewritten(source, "serve")

    expected = run_saved_model(source, TWICE, "v2")
    for loader in LOADERS:
        assert_same_values(expected, run_saved_model(target, TWICE, loader))


def test_a_model_without_variables_loses_its_saver(tmp_path):
    model, _ = frozen(export(tmp_path / "m", lambda x: x + 1, X))

    assert not nodes_of(model, "RestoreV2") and checkpoint_of(model).is_empty
