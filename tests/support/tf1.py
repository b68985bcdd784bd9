"""SavedModels as TensorFlow 1 wrote them."""

import contextlib

import tensorflow as tf

v1 = tf.compat.v1


@contextlib.contextmanager
def switch_and_merge():
    """Makes `tf.cond` and `tf.while_loop` build TF1 control flow."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def export_v1(folder, build, *, tag_sets=(("serve",),)):
    """Saves the graph of `build(x)`, which returns `{signature key: output}`, after training.

    Training runs the collection 'train_op' once, so that no variable has its initial value.
    """
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], name="x")
        signatures = {
            key: v1.saved_model.predict_signature_def({"x": x}, {"y": output})
            for key, output in build(x).items()
        }
        floats = [v for v in v1.global_variables() if v.dtype.base_dtype.is_floating]
        train = tf.group([v.assign_add(tf.ones_like(v)) for v in floats], name="train")
        v1.add_to_collection("train_op", train)
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        session.run([train, v1.get_collection("before_saving")])
        common = {
            "signature_def_map": signatures,
            "assets_collection": v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            "main_op": tf.group(v1.tables_initializer(), v1.get_collection("at_load")),
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, tag_sets[0], **common)
        for tags in tag_sets[1:]:
            v1.get_default_graph().clear_collection("saved_model_main_op")
            builder.add_meta_graph(tags, **common)
        builder.save()
    return folder
