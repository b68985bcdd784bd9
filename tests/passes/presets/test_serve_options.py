import pytest

import graphrewrite as gr
from graphrewrite.pipeline.base import passes_in
from tests.support.verifying import graph, placeholder


def test_only_the_named_passes_are_left_out():
    left_out = ["fuse_rnns", "store_weights"]
    whole = passes_in([gr.passes.Serve(device="CPU")])
    rest = passes_in([gr.passes.Serve(device="CPU", without=left_out)])
    assert rest == [each for each in whole if each.name not in left_out] != whole


def test_a_name_that_serve_lacks_is_refused():
    with pytest.raises(gr.UsageError, match=r"no pass 'fuse_rnn'.*fuse_rnns"):
        gr.run(graph(lambda: -placeholder()), "serve(without=['fuse_rnn'])")
