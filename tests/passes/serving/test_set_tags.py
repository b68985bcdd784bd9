import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphrewrite as gr
from tests.support.graphs import export, rewritten
from tests.support.loaders import assert_same_results


@pytest.fixture
def source(tmp_path):
    w = tf.Variable([2.0, 3.0])
    return export(tmp_path / "m", lambda x: x * w, tf.TensorSpec([2], name="x"), w=w)


def message_of(folder):
    return SavedModel.FromString((folder / "saved_model.pb").read_bytes())


@pytest.mark.parametrize("tags", [[], ["train", "gpu"]])
def test_a_model_gets_the_tag_that_the_server_looks_for(source, tags):
    untagged, _ = rewritten(source, "", name="untagged")
    message = message_of(untagged)
    message.meta_graphs[0].meta_info_def.tags[:] = tags
    (untagged / "saved_model.pb").write_bytes(message.SerializeToString())

    target, _ = rewritten(untagged, "set_tags(tags=['serve'])")

    assert_same_results(source, target, [("serving_default", {"x": [1.0, 2.0]})])
    assert not gr.run(gr.load(target), "set_tags(tags='serve')").changed


def test_a_rewrite_that_sets_tags_can_be_verified(source, cli):
    target = source.with_name("out")
    assert (
        cli("rewrite", source, target, "--passes=set_tags(tags='a, b'),serve", "--verify")[0] == 0
    )
    assert tf.saved_model.load(str(target), tags=["b", "a"]).signatures


def test_refusals(source):
    message = message_of(source)
    message.meta_graphs.add().meta_info_def.tags.append("train")
    with pytest.raises(gr.UsageError, match="Another MetaGraph"):
        gr.run(gr.from_proto(message, tags="serve"), "set_tags(tags='train')")
    with pytest.raises(gr.UsageError, match="A GraphDef has no tags"):
        gr.run(gr.from_proto(message.meta_graphs[0].graph_def), "set_tags(tags='serve')")
    for tags, complaint in (([], "at least one"), (["a,b"], "comma")):
        with pytest.raises(gr.UsageError, match=complaint):
            gr.passes.SetTags(tags=tags)
