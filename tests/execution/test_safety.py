import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.verifying import export, graph, placeholder, v1


def after(effect):
    x = placeholder()
    with tf.control_dependencies([effect]):
        return tf.identity(x)


def writes(path):
    return after(tf.io.write_file(path, "written"))


def writes_in_a_branch(path):
    def write():
        with tf.control_dependencies([tf.io.write_file(path, "written")]):
            return tf.constant(1.0)

    return tf.cond(placeholder(tf.bool, []), write, lambda: tf.constant(2.0))


def prints_to_a_file(path):
    return after(tf.print("written", output_stream=f"file://{path}"))


def reads(path):
    return tf.io.read_file(path)


def reads_what_it_is_told(path):
    return tf.io.read_file(placeholder(tf.string, []))


def fills_a_table(path):
    words = tf.lookup.TextFileInitializer(path, "string", -2, "int64", -1)
    return tf.lookup.StaticHashTable(words, -1).lookup(placeholder(tf.string, [None]))


def calls_python(path):
    return v1.py_func(lambda x: x, [placeholder()], tf.float32)


def receives(path):
    device = "/job:localhost/replica:0/task:0/device:CPU:0"
    return tf.raw_ops.Recv(
        tensor_type=tf.float32,
        tensor_name="t",
        send_device=device,
        send_device_incarnation=1,
        recv_device=device,
    )


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (writes, "writes files"),
        (writes_in_a_branch, "writes files"),
        (prints_to_a_file, "writes files"),
        (reads, "reads files"),
        (reads_what_it_is_told, "reads files"),
        (fills_a_table, "reads files"),
        (calls_python, "calls Python"),
        (receives, "talks to other processes"),
    ],
)
def test_an_unsafe_model_is_not_run(tmp_path, build, reason):
    model = graph(build, str(tmp_path / "file"))
    result = gr.verify(model, model)
    assert result.outcome == "unverified"
    assert reason in result.obstacles[0]
    assert not (tmp_path / "file").exists()


def test_the_second_model_is_guarded_too_until_the_flag_allows_it(tmp_path):
    a, b = graph(placeholder), graph(writes, str(tmp_path / "file"))
    assert gr.verify(a, b).obstacles[0].startswith("B writes files")
    assert not (tmp_path / "file").exists()
    assert gr.verify(a, b, allow_unsafe=True)
    assert (tmp_path / "file").read_text() == "written"


def test_what_is_not_run_does_not_matter(tmp_path):
    def build():
        tf.io.write_file(str(tmp_path / "file"), "written")
        return placeholder()

    model = graph(build)
    assert gr.verify(model, model)


def test_a_model_may_read_its_assets_but_no_path_made_from_them(tmp_path):
    (tmp_path / "greeting.txt").write_text("hello")
    asset = tf.saved_model.Asset(str(tmp_path / "greeting.txt"))
    own = export(tmp_path / "own", {"s": (lambda: tf.io.read_file(asset),)}, asset=asset)
    assert gr.verify(own, own)
    sibling = (lambda: tf.io.read_file(asset.asset_path + ".bak"),)
    other = export(tmp_path / "other", {"s": sibling}, asset=asset)
    assert "reads files" in gr.verify(other, other).obstacles[0]


def test_an_initializer_is_guarded_but_a_method_that_no_signature_calls_is_not(tmp_path):
    def write():
        tf.io.write_file(str(tmp_path / "file"), "written")

    class Log(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="log")

        def _destroy_resource(self):
            if tf.inside_function():
                write()

    serve = {"s": (lambda x: -x, tf.TensorSpec([]))}
    method = export(tmp_path / "a", serve, dump=tf.function(write, input_signature=[]))
    assert gr.verify(method, method)
    resource = export(tmp_path / "b", serve, log=Log())
    (tmp_path / "file").unlink(missing_ok=True)
    assert "writes files" in gr.verify(resource, resource).obstacles[0]
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("tf1", [False, True])
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_branch_that_a_constant_rules_out_does_not_matter(tmp_path, tf1, is_taken):
    def build():
        x = placeholder(tf.string, [])
        return tf.cond(tf.constant(is_taken), lambda: tf.io.read_file(x), lambda: x + "!")

    model = graph(build, tf1_control_flow=tf1)
    assert gr.verify(model, model).outcome == ("unverified" if is_taken else "equal")


@pytest.mark.parametrize("has_init_op", [False, True])
def test_an_init_op_takes_the_place_of_the_initializers_in_collections(tmp_path, has_init_op):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.match_filenames_once(str(tmp_path / "*.csv"))
        x = placeholder()
        init_op = tf.no_op() if has_init_op else None
        builder = v1.saved_model.Builder(str(tmp_path / "a"))
        signatures = {"s": v1.saved_model.predict_signature_def({"x": x}, {"y": -x})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=init_op)
        builder.save()
    assert bool(gr.verify(tmp_path / "a", tmp_path / "a")) == has_init_op


def test_what_comes_before_a_fed_tensor_does_not_matter(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        text, x = tf.io.read_file(str(tmp_path / "file")), placeholder()
        signatures = {
            "length": v1.saved_model.predict_signature_def(
                {"t": text}, {"n": tf.strings.length(text)}
            ),
            "negate": v1.saved_model.predict_signature_def({"x": x}, {"y": -x}),
        }
        builder = v1.saved_model.Builder(str(tmp_path / "a"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    assert gr.verify(tmp_path / "a", tmp_path / "a")


def test_the_saver_of_a_graph_and_tables_for_training_are_not_run(tmp_path):
    with tf.Graph().as_default():
        words = tf.lookup.TextFileInitializer(str(tmp_path / "file"), "string", -2, "int64", -1)
        tf.lookup.StaticHashTable(words, -1)
        tf.multiply(placeholder(), v1.get_variable("w", [3]), name="y")
        v1.train.Saver()
        message = v1.train.export_meta_graph()
    assert gr.verify(*[gr.from_proto(message, outputs=["y", "save/control_dependency"])] * 2)
