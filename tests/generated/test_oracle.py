"""The loaders that judge every rewrite give the right answers, and notice wrong ones."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import loaders

LONG = b"more bytes than fit inside a TF_TString \x00\xff"
CALLS = [
    ("add", {"x": [1, 2], "words": [b"a", LONG]}),
    ("add", {"x": [3], "words": ["é"]}),
    ("add", {"x": [], "words": []}),
]


def export(folder, start):
    module = tf.Module()
    module.total = tf.Variable(start)

    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None], tf.string)])
    def add(x, words):
        return {"total": module.total.assign_add(tf.reduce_sum(x)), "loud": words + "!"}

    tf.saved_model.save(module, str(folder), signatures={"add": add})
    return folder


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return export(tmp_path_factory.mktemp("counter"), 10.0)


@pytest.mark.parametrize("grappler", [True, False])
@pytest.mark.parametrize("loader", loaders.LOADERS)
def test_calls_share_state_within_one_load_only(counter, loader, grappler):
    results = loaders.run_saved_model(counter, CALLS, loader, grappler=grappler)
    assert [result["total"] for result in results] == [13, 16, 16]
    assert [result["loud"].tolist() for result in results] == [
        [b"a!", LONG + b"!"],
        ["é!".encode()],
        [],
    ]


def test_a_changed_weight_is_a_difference_in_every_loader(counter, tmp_path):
    changed = export(tmp_path, 10.001)
    loaders.assert_same_results(counter, changed, CALLS, rtol=1e-3)
    for loader in loaders.LOADERS:
        with pytest.raises(AssertionError, match=rf"{loader} loader, call\[0\]\['total'\]"):
            loaders.assert_same_results(counter, changed, CALLS, loaders=[loader])


def test_the_cc_loader_reports_errors(counter):
    with pytest.raises(tf.errors.OpError, match="tags"):
        loaders.run_saved_model(counter, CALLS, "cc", tags=["train"])


@pytest.mark.parametrize(
    "other", [[np.float64(1)], [np.float32([1])], [np.float32("nan")], [np.float32(1)] * 2]
)
def test_dtypes_shapes_and_lengths_count(other):
    with pytest.raises(AssertionError):
        loaders.assert_same_values([np.float32(1)], other, rtol=0.1)


def test_a_graph_has_the_devices_asked_for():
    with tf.Graph().as_default() as graph, tf.device("/cpu:2"):
        tf.negative(tf.compat.v1.placeholder(tf.float32, name="x"), name="y")
    graph_def = graph.as_graph_def()
    assert loaders.run_graph(graph_def, "y:0", {"x:0": 2}, soft_placement=False) == -2
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"):
        loaders.run_graph(graph_def, "y:0", {"x:0": 2}, cpus=2, soft_placement=False)
