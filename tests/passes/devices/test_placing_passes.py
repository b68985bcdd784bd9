"""clear_devices, remap_devices and set_device."""

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes import RemapDevices
from tests.support import corpus, sequence_models
from tests.support.graphs import export, model_of, placeholder, reasons, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.tf1 import export_v1

v1 = tf.compat.v1
CALLS = [("serving_default", {"x": [1, 2]})]


def devices_of(model):
    return {node.device for graph in model.graphs for node in graph} - {""}


def objects_of(model):
    return model.to_proto().meta_graphs[0].object_graph_def.nodes


def assert_runs_where_it_is_placed(source, result, calls=CALLS):
    expected = run_saved_model(source, calls)
    for loader in PYTHON_LOADERS:
        assert_same_values(expected, run_saved_model(result, calls, loader, soft_placement=False))


def tf1_model(folder, device):
    def build(x):
        with tf.device(device):
            return {"serving_default": x * v1.get_variable("w", [2], use_resource=False)}

    export_v1(folder, build)
    return folder


def tf2_model(folder, device):
    with tf.device(device):
        weight = tf.Variable([3.0, 4.0], name="weight")

    @tf.function(autograph=False)
    def inner(x):
        with tf.device(device):
            return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * weight), (0, x))[1]

    module = tf.Module()
    module.weight, module.f = weight, tf.function(inner, input_signature=[tf.TensorSpec([2])])
    policy = "save_variable_devices" if device else None
    options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
    tf.saved_model.save(module, str(folder), module.f, options)
    return folder


@pytest.fixture(scope="module", params=[tf1_model, tf2_model])
def models(request, tmp_path_factory):
    """One model without devices, and the same on a GPU that this host lacks."""
    folder = tmp_path_factory.mktemp("placed")
    on_cpu = request.param(folder / "cpu", "/cpu:0")
    model = gr.load(on_cpu)
    gr.run(model, "remap_devices(mapping={'CPU': 'GPU:1'})")
    assert {"/device:GPU:1"} <= devices_of(model)
    gr.save(model, folder / "gpu")
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_saved_model(folder / "gpu", CALLS, soft_placement=False)
    return on_cpu, folder / "gpu"


def test_clear_devices_reaches_functions_and_the_object_graph(models):
    on_cpu, on_gpu = models
    result, report = rewritten(on_gpu, "clear_devices", "cleared")
    assert report.after == report.before
    assert b"device:GPU" not in (result / "saved_model.pb").read_bytes()
    assert_runs_where_it_is_placed(on_cpu, result)


def test_remap_devices_reaches_functions_and_the_object_graph(models):
    on_cpu, on_gpu = models
    result, _ = rewritten(on_gpu, "remap_devices(mapping={'gpu': 'CPU:0'})", "remapped")
    assert b"device:GPU" not in (result / "saved_model.pb").read_bytes()
    assert_runs_where_it_is_placed(on_cpu, result)


def test_set_device_gives_a_model_that_runs_there(models):
    on_cpu, on_gpu = models
    result, _ = rewritten(on_gpu, "clear_devices,set_device(device='CPU:1')", "set")
    model = gr.load(result)
    assert devices_of(model) == {"/device:CPU:1"}
    variables = [item.variable for item in objects_of(model) if item.HasField("variable")]
    assert all(variable.device == "/device:CPU:1" for variable in variables)
    assert not gr.run(model, "set_device(device='CPU:1')").changed
    assert_runs_where_it_is_placed(on_cpu, result)


def test_devices_in_attributes_are_reached():
    def build():
        tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], allowed_devices=["/gpu:0"], name="v")
        ends = {"send_device": "/gpu:0", "recv_device": "/cpu:0", "send_device_incarnation": 1}
        tf.raw_ops.Send(tensor=placeholder("x"), tensor_name="t", name="send", **ends)

    model = model_of(build)
    model.graph["x"].assigned_device = "/gpu:0"
    gr.run(model, "remap_devices(mapping={'GPU:0': 'GPU:1'})")
    x, variable, send = (model.graph[name] for name in ("x", "v", "send"))
    moved = [x.assigned_device, *variable.attrs["allowed_devices"], send.attrs["send_device"]]
    assert moved == ["/device:GPU:1"] * 3
    assert list(reasons(gr.run(model, "clear_devices"))) == ["send"]
    assert (x.device, variable.attrs["allowed_devices"]) == ("", [])
    assert send.attrs["send_device"] == "/device:GPU:1"


@pytest.mark.parametrize(
    ("mapping", "before", "after"),
    [
        ({"GPU": "CPU:0"}, "/job:w/gpu:1", "/job:w/device:CPU:0"),
        ({"GPU": "CPU"}, "/device:GPU:1", "/device:CPU:*"),
        ({"GPU": "CPU", "GPU:1": "GPU:0"}, "/device:GPU:1", "/device:GPU:0"),
        ({"GPU:0": "GPU:1", "GPU:1": "GPU:0"}, "/gpu:0", "/device:GPU:1"),
        ({"/job:ps": ""}, "/job:ps/task:3/cpu:0", "/device:CPU:0"),
        ({"/job:ps": "/job:w"}, "/job:ps/task:3", "/job:w/task:3"),
        ({"GPU:0": "CPU:0"}, "/gpu:1", "/gpu:1"),
    ],
)
def test_remapping_exchanges_the_parts_that_a_key_gives(mapping, before, after):
    model = model_of(lambda: placeholder("x"))
    model.graph["x"].device = before
    report = gr.run(model, [RemapDevices(mapping=mapping)])
    assert model.graph["x"].device == after
    assert before != after or "The model's devices are: /gpu:1" in report.passes[0].warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "remap_devices(mapping={'': 'CPU'})",
        "remap_devices(mapping={'GPU': 'C P U'})",
        "remap_devices(mapping={'/gpu:0': '', 'GPU:0': ''})",
        "set_device(device='')",
        "set_device(device='TPU:0')",
    ],
)
def test_a_device_that_makes_no_sense_is_refused(text):
    with pytest.raises(gr.UsageError):
        gr.run(model_of(lambda: placeholder("x")), text)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the GPU kernel registry")
def test_set_device_needs_a_kernel_for_the_whole_colocation_group():
    def build():
        x = placeholder("x")
        text = tf.strings.as_string(x, name="text")
        with v1.colocate_with(text):
            tf.negative(x, name="follower")
        with tf.device("/cpu:0"):
            placed = tf.exp(x, name="placed")
        with v1.colocate_with(placed):
            tf.tanh(x, name="tied").op._set_device("")
        tf.constant("a", name="string")
        tf.matmul([[x]], [[x]], name="product")

    model = model_of(build)
    skipped = reasons(gr.run(model, "set_device(device='GPU:0')"))
    assert sorted(skipped) == ["follower", "string", "text", "tied"]
    assert skipped["string"] == "Const has no GPU kernel for dtype=string"
    assert model.graph["product"].device == "/device:GPU:0"
    assert run_graph(model.to_proto(), "product:0", {"x:0": 3}) == 9


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the GPU kernel registry")
def test_a_variable_is_placed_only_if_its_users_in_functions_can_follow(tmp_path):
    counter, weight = tf.Variable(0, dtype=tf.int64, name="n"), tf.Variable(2.0, name="w")

    def function(x):
        tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=9, T=tf.int64)
        return x * weight

    model = gr.load(export(tmp_path / "in", function, tf.TensorSpec([]), n=counter, w=weight))
    gr.run(model, "set_device(device='GPU:0')")
    placed = {node.attrs["shared_name"]: node.device for node in model.graph.find("VarHandleOp")}
    assert placed == {"n": "", "w": "/device:GPU:0"}


def test_half_plus_two_for_gpu_runs_without_soft_placement(tmp_path):
    entry = corpus.named("serving-half-plus-two-gpu")
    calls = [("serving_default", {"x": [[1.0], [5.0]]})]
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_saved_model(corpus.path(entry), calls, soft_placement=False)
    model = corpus.load(entry)
    gr.run(model, "clear_devices")
    gr.save(model, tmp_path / "out")
    assert_runs_where_it_is_placed(corpus.path(entry), tmp_path / "out", calls)


def test_set_device_leaves_a_function_on_the_single_threaded_executor_whole(tmp_path):
    keras = sequence_models.keras_version(2)
    x = keras.Input((None, 3), name="x")
    model = gr.load(sequence_models.export(keras, x, keras.layers.GRU(4)(x), tmp_path / "model"))

    gr.run(model, "serve(device='CPU'),set_device(device='CPU:1')")

    calls = [node for graph in model.graphs for node in graph if node.attrs.get("executor_type")]
    assert {node.device for call in calls for node in gr.Call.of(call).functions[0]} == {""}
    assert "/device:CPU:1" in devices_of(model)
