import copy

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export, model_of, nodes_of, placeholder
from tests.support.loaders import assert_same_results


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    w = tf.Variable([2.0, 3.0])
    folder = tmp_path_factory.mktemp("model") / "m"
    return export(folder, lambda x: {"y": x * w}, tf.TensorSpec([2], name="x"), w=w)


@pytest.mark.parametrize("duplicate", [gr.Model.copy, copy.copy, copy.deepcopy])
def test_a_copy_has_earlier_edits_and_not_later_ones(duplicate):
    model = model_of(lambda: tf.negative(placeholder("x"), name="y"), outputs=["y"])
    model.graph["y"].op = "Abs"
    other, unedited = duplicate(model), duplicate(model)
    other.graph["y"].op = "Exp"
    model.graph["y"].op = "Log"
    assert [m.to_proto().node[-1].op for m in (model, other, unedited)] == ["Log", "Exp", "Abs"]
    assert other.graph["y"].is_pinned


def test_a_copy_and_its_original_are_saved_independently(source, tmp_path):
    model = gr.load(source)
    frozen = model.copy()
    gr.run(frozen, "freeze_variables")
    assert nodes_of(model, "ReadVariableOp")
    for name, each in {"frozen": frozen.copy(), "original": model}.items():
        gr.save(each, tmp_path / name)
        assert_same_results(source, tmp_path / name, [("serving_default", {"x": [1.0, 2.0]})])


def test_signatures_refuse_an_edit_that_would_be_lost(source):
    signatures = gr.load(source).signatures
    outputs = signatures["serving_default"].outputs
    with pytest.raises(gr.EditError):
        outputs["extra"] = outputs["y"]
    with pytest.raises(gr.EditError):
        del signatures["serving_default"]
