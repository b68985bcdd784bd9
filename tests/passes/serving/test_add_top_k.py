import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.loaders import LOADERS, assert_same_values, run_graph, run_saved_model

X = np.array([[0.25, 3, 1], [2, -1, 0.5]], np.float32)


def scores(shape=(None, 3)):
    return graph_def(lambda: tf.identity(placeholder("x", shape=shape), name="y"))


def labels_of(labels, shape=(None, 3), x=X):
    step = gr.passes.AddTopK(output="y", k=3, labels=labels)
    model = assert_pass_contract(scores(shape), [step])
    return [label.decode() for label in run_graph(model.to_proto(), "top_labels:0", {"x:0": x})[0]]


def test_the_old_outputs_stay(tmp_path):
    source = export(tmp_path / "in", lambda x: {"y": x * 2}, tf.TensorSpec([None, 3], name="x"))
    result, _ = rewritten(source, "add_top_k(output='y', k=2)")
    assert gr.load(result).signatures["serving_default"].outputs["top_scores"].shape.dims == (
        None,
        2,
    )
    expected = {
        "y": X * 2,
        "top_scores": np.float32([[6, 2], [4, 1]]),
        "top_indices": np.int32([[1, 2], [0, 2]]),
    }
    for loader in LOADERS:
        (answer,) = run_saved_model(result, [("serving_default", {"x": X})], loader)
        assert_same_values(expected, answer)


def test_softmax_is_over_all_classes_and_keeps_the_order_of_the_logits():
    x = np.float32([[0.25, 3, 1], [-500, 0, -200]])
    model = assert_pass_contract(scores(), "add_top_k(output='y', k=2, softmax=True)")
    y, best, indices = run_graph(
        model.to_proto(), ["y:0", "top_scores:0", "top_indices:0"], {"x:0": x}
    )
    assert y.tolist() == x.tolist() and indices.tolist() == [[1, 2], [1, 2]]
    np.testing.assert_allclose(best, tf.nn.softmax(x)[:, 1:], rtol=1e-6)


def test_a_second_softmax_is_mentioned(tmp_path):
    source = export(tmp_path / "in", lambda x: tf.nn.softmax(x), tf.TensorSpec([None, 3]))
    _, report = rewritten(source, "add_top_k(output='output_0', k=2, softmax=True)")
    assert "is a softmax already" in str(report)


@pytest.mark.parametrize(
    "data",
    [
        "cat\nhot dog\ncafé".encode(),
        "cat\r\nhot dog\r\ncafé\r\n".encode("utf-8-sig"),
        "cat\r\nhot dog\r\ncafé\r\n\r\n".encode("utf-16"),
        "\ncat \n\n hot dog\ncafé\n\n".encode(),
    ],
)
def test_labels_as_editors_save_them(tmp_path, data):
    (tmp_path / "labels").write_bytes(data)
    assert labels_of(tmp_path / "labels") == ["hot dog", "café", "cat"]


def test_a_blank_label_counts_where_it_is_needed(tmp_path):
    (tmp_path / "labels").write_text("\nb\nc\n")
    assert labels_of(tmp_path / "labels") == ["b", "c", ""]


def test_an_unknown_number_of_classes_is_checked_when_the_model_runs():
    assert labels_of(["a", "b", "c"], None) == ["b", "c", "a"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not that of the 4 labels"):
        labels_of(["a", "b", "c", "d"], None)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("add_top_k(output='y', k=1, labels=['a', 'b'])", "2 labels, but 'y' has 3 classes"),
        ("add_top_k(output='y', k=1, labels='no/such/file')", "Cannot read no/such/file"),
        ("add_top_k(output='y', k=4)", "only 3 classes"),
        ("add_top_k(output='y', k=0)", "at least 1"),
        ("add_top_k(output='scores', k=1)", "The model has y"),
        ("add_top_k(output='y', k=1),add_top_k(output='y', k=2)", "already a 'top_scores'"),
    ],
)
def test_refusals(passes, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.rewrite(scores(), passes)
