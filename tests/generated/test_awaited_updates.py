"""Whichever node of a layer waits for an update, the outputs still wait for it afterwards."""

import random

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.generated import layered, models
from tests.support.graphs import graph_def

MODELS = 4
UPDATES = 12
# The rewrites of these compute sizes anew, or read fewer inputs than the layer did.
LAYERS = ["cudnn_rnn", "last_layer", "padded_encoder", "ranker", "recurrent", "sparse_embeddings"]


def with_updates(generated, rng):
    """A graph in which some of the nodes that compute sizes wait for an update each."""
    model = gr.from_proto(generated.graph_def, **generated.interface)
    in_loops = gr.ancestors(model.graph.find("Enter"), lambda n: () if n.op == "Exit" else n.users)
    candidates = [
        node.name
        for node in model.graph
        if node.is_pure and node not in in_loops and node.outputs
        if node.outputs[0].dtype.is_integer
    ]
    waiting = rng.sample(candidates, min(UPDATES, len(candidates)))

    def build():
        tf.import_graph_def(generated.graph_def, name="")
        count = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="count")
        for k in range(len(waiting)):
            tf.raw_ops.AssignAddVariableOp(resource=count, value=k, name=f"update_{k}")

    graph = graph_def(build)
    for node in (node for node in graph.node if node.name in waiting):
        node.input.append(f"^update_{waiting.index(node.name)}")
    return gr.from_proto(graph, **generated.interface)


def awaited(model, outputs):
    above = {name: gr.ancestors([model.graph[name.partition(":")[0]]]) for name in outputs}
    pairs = ((name, node) for name, nodes in above.items() for node in nodes)
    return {(name, node.name) for name, node in pairs if node.op == "AssignAddVariableOp"}


@pytest.mark.parametrize("layer", LAYERS)
def test_outputs_wait_for_the_same_updates(layer):
    rng = random.Random(layer)
    for seed in range(MODELS):
        recipe = models.Recipe(((layer, seed),), "layers_graph_def", ("any_length",), seed=seed)
        generated = layered.build(recipe, has_gpu=True)
        model, outputs = with_updates(generated, rng), generated.interface["outputs"]
        before = awaited(model, outputs)
        gr.run(model, "serve(device='CPU'),skip_padding(even_if_small=True)")
        assert before and before <= awaited(model, outputs), recipe
