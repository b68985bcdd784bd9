import json
import random

import pytest

import graphrewrite as gr
from graphrewrite.views.difference import compare
from graphrewrite.views.drawing.collapsing import collapsed
from graphrewrite.views.drawing.sketching import sketch_outputs
from graphrewrite.views.summary import summarize
from graphrewrite.views.summary_text import format_summary
from tests.support import corpus


@corpus.each()
def test_real_models_can_be_summarized_and_drawn(entry):
    model = corpus.load(entry)
    summary = summarize(model)
    assert sum(summary.ops.values()) == entry["nodes"]
    assert len(format_summary(summary, []).splitlines()) <= 50
    json.dumps(summary.to_dict())

    sketch = collapsed(sketch_outputs(model))
    assert 0 < len(sketch.vertices) <= 100
    assert len(sketch.edges) <= 300


@pytest.mark.parametrize("name", ["tfnet-keras-lstm", "tfdf-adult-rf", "kws-gru"])
def test_the_order_of_a_real_model_does_not_count(name):
    message = (model := corpus.load(corpus.named(name))).to_proto()
    original = gr.from_proto(message)
    graph = message.meta_graphs[0] if model.kind == "saved_model" else message
    graph = graph if model.kind == "graph_def" else graph.graph_def
    shuffle = random.Random(0).random
    for items in (
        graph.node,
        graph.library.function,
        *(f.node_def for f in graph.library.function),
    ):
        items.sort(key=lambda _: shuffle())
    assert compare(original, gr.from_proto(message)).is_same
