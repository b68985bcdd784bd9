import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support import loaders
from tests.support.graphs import export


@pytest.mark.parametrize("depth", [1, 2])
def test_no_node_is_written_with_the_name_that_an_inlined_one_gets(tmp_path, depth):
    def network(x):
        return tf.sin(x, name="done") + x

    for _ in range(depth):
        network = tf.function(lambda x, inner=network: tf.identity(inner(x)), autograph=False)
    export(tmp_path / "before", lambda x: {"y": tf.cos(network(x))}, tf.TensorSpec([], name="x"))
    model = gr.load(tmp_path / "before")
    (cosine,) = (node for graph in model.graphs for node in graph.find("Cos"))
    cosine.name = "PartitionedCall/" * depth + "done"
    gr.save(model, tmp_path / "after")

    calls = [("serving_default", {"x": 2.0})]
    loaders.assert_same_results(tmp_path / "before", tmp_path / "after", calls, grappler=False)
    written = gr.load(tmp_path / "after")
    assert cosine.name not in written.functions[cosine.graph.name]
