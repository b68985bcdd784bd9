import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from tests.support.examples import example
from tests.support.graphs import model_of, placeholder, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.serving import write_warmup
from tests.support.versions import needs_keras_3

v1 = tf.compat.v1
DEFAULT = "serving_default"


def parsed(shape, dtype, options, records):
    model = model_of(lambda: tf.identity(placeholder("x", dtype, shape), name="y"))
    gr.run(model, f"parse_examples({options})")
    return run_graph(model.to_proto(), "y:0", {"examples:0": records}).tolist()


@pytest.mark.parametrize("library", [pytest.param(keras, marks=needs_keras_3), tf_keras])
def test_a_keras_model_and_its_warm_up(library, tmp_path):
    layers = library.layers
    size, word = library.Input((2,), name="size"), library.Input((), dtype="int32", name="word")
    joined = layers.Concatenate()([size, layers.Embedding(5, 3)(word)])
    library.Model([size, word], layers.Dense(2)(joined)).export(source := tmp_path / "export")
    columns = {"size": np.float32([[1, 2], [0.5, 0.5]]), "word": np.int32([4, 0])}
    write_warmup(
        source, [warmup.predict_log(DEFAULT, {k: gr.Tensor(v) for k, v in columns.items()})]
    )
    result, _ = rewritten(source, "parse_examples(input='records', defaults={'size': 0.5})")

    (expected,) = run_saved_model(source, [(DEFAULT, columns)])
    (log,) = warmup.parse_logs((result / warmup.WARMUP_FILE).read_bytes())
    stored = warmup.inputs_of(log.predict_log.request)["records"].numpy()
    records = [example(size=[1.0, 2.0], word=[4]), example(word=[0])]
    calls = [(DEFAULT, {"records": stored}), ("serve", {"records": records})]
    for loader in LOADERS:
        assert_same_values([expected] * 2, run_saved_model(result, calls, loader), atol=1e-6)


def test_tf1_signatures_with_shared_sparse_and_scalar_inputs(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        a, scale = placeholder("a", shape=[None]), placeholder("scale")
        lists = v1.sparse_placeholder(tf.float32, [None, None])
        total = tf.sparse.reduce_sum(lists, 1) * scale + a
        signatures = {
            "sum": v1.saved_model.predict_signature_def(
                {"a": a, "lists": lists, "scale": scale}, {"y": total}
            ),
            "echo": v1.saved_model.predict_signature_def({"a": a}, {"y": a}),
        }
        builder = v1.saved_model.Builder(str(source := tmp_path / "export"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    result, _ = rewritten(source, "parse_examples")
    records = [example(a=[1.0], lists=[2.0, 3.0]), example(a=[4.0])]
    calls = [("sum", {"examples": records, "scale": 10}), ("echo", {"examples": records})]
    for loader in LOADERS:
        answers = run_saved_model(result, calls, loader)
        assert [each["y"].tolist() for each in answers] == [[51, 4], [1, 4]]


def test_lists_are_equally_long_unless_they_have_a_padding():
    even, uneven = [example(x=[1, 2, 3, 4])] * 2, [example(x=[1, 2, 3, 4]), example(x=[5, 6])]
    assert parsed([None, None, 2], tf.int32, "", even) == [[[1, 2], [3, 4]]] * 2
    assert parsed([None, None], tf.int32, "padding={'x': 9}", uneven)[1] == [5, 6, 9, 9]
    with pytest.raises(tf.errors.InvalidArgumentError, match="x differ in length"):
        parsed([None, None], tf.int32, "", uneven)


def test_a_value_is_cast_only_if_it_fits():
    assert parsed([None], tf.bool, "", [example(x=[1]), example(x=[0])]) == [True, False]
    assert parsed([1], tf.float64, "", [example(x=[0.5])]) == [0.5]
    with pytest.raises(tf.errors.InvalidArgumentError, match="x does not fit uint8"):
        parsed([None], tf.uint8, "", [example(x=[256])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="required"):
        parsed([None], tf.int64, "", [example(other=[1])])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([None, 2], "features=['c']", "'c', which is no input"),
        ([None, 2], "features=[]", "no input to make a feature of"),
        ([None, 2], "input='a', features=['b']", "already an input 'a'"),
        ([None, 2], "input=''", "is empty"),
        ([None, 2], "defaults={'b': [1, 2, 3]}", "must have 1 or 2 values"),
        ([None, 2], "defaults={'b': 'one'}", "cannot be 'one'"),
        ([None, 2], "padding={'b': 0}", "no dense list"),
        ([None, None], "defaults={'b': 0}", "no feature of a fixed size"),
        ([None, None, None], "", "does not tell its shape"),
        (None, "", "has no batch axis"),
        ([3], "", "share no batch axis"),
    ],
)
def test_refusals(shape, options, message):
    model = model_of(lambda: (-placeholder("a", shape=[None]), -placeholder("b", shape=shape)))
    with pytest.raises(gr.UsageError, match=message):
        gr.run(model, f"parse_examples({options})")
