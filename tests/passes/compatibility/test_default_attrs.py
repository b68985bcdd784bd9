import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, model_of, nodes_of, placeholder, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results
from tests.support.tf1 import export_v1


def product(x):
    return tf.matmul([x], [x], transpose_b=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: export_v1(folder, lambda x: {"serving_default": product(x)}),
        lambda folder: export(folder, product, tf.TensorSpec([2])),
    ],
    ids=["tf1", "tf2"],
)
def test_defaults_come_and_go(make, tmp_path):
    source = make(tmp_path / "in")
    for name, is_spelled in (("strip_default_attrs", False), ("add_default_attrs", True)):
        result, _ = rewritten(source, name, name)
        model = gr.load(result)
        stored = nodes_of(model, "MatMul")[0].attrs.stored()
        assert stored["transpose_b"] and ("transpose_a" in stored) == is_spelled
        assert model.to_proto().meta_graphs[0].meta_info_def.stripped_default_attrs != is_spelled
        calls = [("serving_default", {"x": [1, 2]})]
        assert_same_results(source, result, calls, loaders=PYTHON_LOADERS)


def test_attributes_that_the_exporter_did_not_know_are_not_added():
    with tf.Graph().as_default():
        tf.matmul(placeholder("x", shape=[1, 1]), [[1.0]], name="y")
        meta_graph = tf.compat.v1.train.export_meta_graph(strip_default_attrs=True)
    (old,) = (op for op in meta_graph.meta_info_def.stripped_op_list.op if op.name == "MatMul")
    old.attr.remove(next(attr for attr in old.attr if attr.name == "transpose_b"))
    stored = gr.rewrite(meta_graph, "add_default_attrs").graph_def.node[-1].attr
    assert "transpose_a" in stored and "transpose_b" not in stored


def test_a_negative_zero_is_not_the_default_zero():
    def build():
        x = placeholder("x")
        tf.raw_ops.CropAndResize(
            image=[[[[x]]]],
            boxes=[[0.0, 0, 1, 1]],
            box_ind=[0],
            crop_size=[1, 1],
            extrapolation_value=-0.0,
            name="y",
        )

    model = model_of(build)
    gr.run(model, "strip_default_attrs")
    assert sorted(model.graph["y"].attrs.stored()) == ["T", "extrapolation_value"]
