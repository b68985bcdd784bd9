"""The passes of `prepare`, on models that TensorFlow wrote, judged by TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function as legacy
from tensorflow.python.ops.control_flow_switch_case import execute_fn_for_device

import graphrewrite as gr
from graphrewrite.testing import assert_pass_contract
from tests.support import corpus
from tests.support.graphs import (
    export,
    graph_def,
    model_of,
    nodes_of,
    placeholder,
    reasons,
    rewritten,
)
from tests.support.loaders import assert_same_results, assert_same_values, graph_session, run_graph

v1 = tf.compat.v1
PASSES = "fold_device_index fold_branches sink_into_branches form_xla_clusters assign_const_devices"
X = np.float32([[0.5, -1.0], [2.0, 0.25]])
SPECS = tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([], tf.int32, name="i")
CALLS = [("serving_default", {"x": X, "i": np.int32(i)}) for i in (0, 1, 2, -1, 7)]


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def gradients(folder):
    loaded, results = tf.saved_model.load(str(folder)), []
    for _, inputs in CALLS:
        x = tf.constant(inputs["x"])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loaded.f(x, inputs["i"])
        found = tape.gradient(y, [x, loaded.w], unconnected_gradients="zero")
        results.append([y.numpy(), *(tf.convert_to_tensor(g).numpy() for g in found)])
    return results


def assert_same_model(before, after):
    assert not gr.load(after).check()
    assert_same_results(before, after, CALLS, rtol=1e-6)
    assert_same_values(gradients(before), gradients(after), rtol=1e-5, atol=1e-7)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    w, calls = tf.Variable(X + 1), tf.Variable(0.0, trainable=False)

    @function
    def helper(x):
        return tf.sin(x)

    def count(x):
        calls.assign_add(1.0)
        return tf.tanh(x)

    def model(x, i):
        two = tf.constant(2.0)
        with tf.device("/cpu:1"):
            a = x * two
            a = execute_fn_for_device({"GPU": lambda: -a, "CPU": lambda: a + 1}, lambda: a)
        with tf.device("/device:CPU:2"):
            b = tf.matmul(a, w) + two
        deep, side = helper(tf.exp(b / 9)), tf.cos(a)
        c = tf.switch_case(
            i, [lambda: a, lambda: side, lambda: tf.cond(i > 2, lambda: deep, lambda: a)]
        )
        fixed = tf.raw_ops.Identity(input=tf.constant(1))
        d = tf.switch_case(fixed, [lambda: -c, lambda: c * w[0, 0]])
        return function(count, jit_compile=True)(d) + tf.stop_gradient(calls.read_value())

    return export(tmp_path_factory.mktemp("all") / "in", model, *SPECS, w=w, calls=calls)


@pytest.mark.parametrize("passes", [*PASSES.split(), "prepare"])
def test_values_effects_and_gradients_hold_on_every_branch(everything, passes):
    after, report = rewritten(everything, passes, passes)
    assert all(entry.changed for entry in report.passes)
    assert_same_model(everything, after)
    assert not gr.run(gr.load(after), passes).changed


@corpus.each()
def test_the_corpus_goes_through(entry, tmp_path):
    model = corpus.load(entry)
    report = gr.run(model)
    gr.save(model, output := tmp_path / "model.meta")
    if entry["run"] == "plain" and report.changed:
        expected = corpus.results(entry, corpus.path(entry))
        assert_same_values(expected, corpus.results(entry, output))
    assert report.changed or model.to_proto() == corpus.load(entry).to_proto()


# assign_const_devices


def const_devices(model, *readers):
    constants = [model.graph[reader].inputs[-1].node for reader in readers]
    return [(node.requested_device, node.assigned_device) for node in constants]


def read_on(devices, value=1.0):
    constant = tf.constant(value, name="k")
    for index, device in enumerate(devices):
        with tf.device(device):
            tf.identity(constant, f"r{index}")


def test_the_original_serves_the_first_device_unless_its_name_must_survive():
    for outputs, clones in (("r0,r1", 1), ("r0,r1,k", 2)):
        model = model_of(lambda: read_on(["/cpu:0", "/cpu:1"]), outputs=outputs)
        (entry,) = gr.run(model, "assign_const_devices").passes
        assert entry.counts == {"clones": clones, "bytes added": 4 * clones}
        assert const_devices(model, "r0", "r1") == [("/device:CPU:0", ""), ("/device:CPU:1", "")]


def test_an_assigned_device_never_becomes_a_request():
    model = model_of(lambda: read_on(["/cpu:0"]))
    model.graph["r0"].assigned_device = "/device:GPU:0"
    gr.run(model, "assign_const_devices")
    assert const_devices(model, "r0") == [("", "/device:GPU:0")]
    assert run_graph(model.to_proto(), "r0:0", soft_placement=False) == 1


def test_strings_stay_off_accelerators():
    model = model_of(lambda: read_on(["/gpu:0", "/cpu:0"], "text"))
    assert "stays off" in reasons(gr.run(model, "assign_const_devices"))["k"]
    assert const_devices(model, "r0", "r1") == [("", ""), ("/device:CPU:0", "")]


@pytest.mark.parametrize(
    ("passes", "inputs", "reason"),
    [("assign_const_devices(max_bytes=3)", "", "max_bytes"), ("assign_const_devices", "k", "fed")],
)
def test_large_and_fed_constants_stay(passes, inputs, reason):
    report = gr.run(model_of(lambda: read_on(["/cpu:0"]), inputs=inputs), passes)
    assert not report.changed and reason in reasons(report)["k"]


def test_a_reader_that_follows_its_variable_counts_as_unplaced():
    def build():
        with tf.device("/cpu:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="v")
        one = tf.constant(1.0)
        with tf.device("/gpu:0"):
            tf.raw_ops.AssignVariableOp(resource=handle, value=one, name="far")
        with tf.device("/cpu:0"):
            tf.raw_ops.AssignVariableOp(resource=handle, value=one, name="near")

    model = model_of(build)
    gr.run(model, "assign_const_devices")
    assert const_devices(model, "far", "near") == [("", ""), ("/device:CPU:0", "")]


# fold_device_index


def device_index(device):
    with tf.device(device):
        return tf.raw_ops.DeviceIndex(device_names=["GPU", "CPU"], name="index")


@pytest.mark.parametrize(
    ("device", "option", "index"),
    [
        ("/gpu:0", None, 0),
        ("/device:CPU", "GPU", 1),
        ("/device:TPU:0", None, 2),
        ("", "cpu", 1),
        ("/job:a", "CPU", 1),
        ("", None, None),
        ("CPU:0", "CPU", None),
    ],
)
def test_device_index(device, option, index):
    message = graph_def(lambda: device_index(""))
    message.node[0].device = device
    model = gr.from_proto(message)
    (entry,) = gr.run(model, [gr.passes.FoldDeviceIndex(device=option)]).passes
    constant = model.graph.value("index").constant
    assert (constant and constant.numpy()) == index
    assert model.graph["index"].device == device
    assert (bool(entry.warnings), bool(entry.skips)) == (index in (0, 2), index is None)


def test_device_index_stays_where_its_own_device_does_not_decide():
    def build():
        legacy.Defun(func_name="by_name")(lambda: device_index("/gpu:0"))()
        function(lambda: device_index("/cpu:0"), jit_compile=True)()

    report = gr.run(model_of(build), "fold_device_index(device='CPU')")
    assert not report.changed and len(report.passes[0].skips) == 2


# fold_branches


@pytest.mark.parametrize("predicate", [True, False, 0, 2, 0.0, np.nan, "", "no", [False], []])
def test_the_rule_of_truth(predicate):
    def build():
        branches = [function(lambda n=n: tf.constant(n)).get_concrete_function() for n in (1, 2)]
        for branch in branches:
            branch.add_to_graph()
        tf.raw_ops.If(
            cond=tf.identity(predicate), input=[], Tout=[tf.int32], name="y",
            then_branch=branches[0], else_branch=branches[1],
        )  # fmt: skip

    message = graph_def(build)
    model = assert_pass_contract(message, "fold_branches", verify=False)
    assert model.graph["y"].op == "StatefulPartitionedCall" and len(model.functions) == 1
    assert run_graph(model.to_proto(), "y:0") == run_graph(message, "y:0", grappler=False)


def conditional(predicate, operand, name="if"):
    return tf.identity(tf.cond(predicate, lambda: operand, lambda: 0.0, name=name), f"{name}_y")


def test_a_selector_that_can_be_fed_is_not_constant():
    model = model_of(lambda: conditional(v1.placeholder_with_default(True, []), placeholder("x")))
    assert not gr.run(model, "fold_branches").changed


def test_a_branch_with_a_loose_effect_is_not_folded():
    model = model_of(lambda: conditional(tf.constant(True), placeholder("x")))
    branch = gr.Call.of(model.graph["if"]).functions[0]
    branch.add("PrintV2", branch.add_constant("loose").outputs)
    assert "nothing waits for" in reasons(gr.run(model, "fold_branches"))["if"]


# form_xla_clusters


def test_a_cluster_is_still_compiled():
    uncompilable = function(lambda x: tf.strings.as_string(x), jit_compile=True)
    message = gr.rewrite(graph_def(lambda: tf.identity(uncompilable(placeholder("x")), "y")))
    assert sum("_graphrewrite_xla_cluster" in f.attr for f in message.library.function) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        run_graph(message, "y:0", {"x:0": 1})


def test_a_graph_with_a_cluster_becomes_a_saved_model_that_loads(tmp_path):
    compiled = function(lambda x: -x, jit_compile=True)
    model = model_of(lambda: tf.identity(compiled(placeholder("x")), "y"))
    gr.run(model)
    gr.save(model, tmp_path / "out", format="saved_model")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    assert loaded.signatures["serving_default"](x=tf.constant(2.0))["y"] == -2


# sink_into_branches


def sunk_names(model):
    return sorted(n.name for f in model.functions.values() for n in f if "_tfg_cf_sunk_" in n.name)


def test_a_defun_with_its_own_gradient_does_not_sink():
    from tensorflow.python.framework.function import Defun

    @Defun(tf.float32, tf.float32)
    def steeper(x, dy):
        return dy * 9

    @Defun(tf.float32, grad_func=steeper)
    def square(x):
        return x * x

    def build():
        x = placeholder("x")
        work = square(x) * 2
        tf.identity(tf.cond(placeholder("p", tf.bool), lambda: work + 1, lambda: x), "y")

    model = model_of(build)
    assert gr.run(model, "sink_into_branches").changed
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, y = tf.import_graph_def(model.to_proto(), name="", return_elements=["x:0", "y:0"])
        assert session.run(tf.gradients(y, x), {x: 3, "p:0": True}) == [18]


def test_sinking_goes_on_into_nested_branches_but_not_into_loops():
    def build():
        p, work = placeholder("p", tf.bool), tf.exp(placeholder("x"), "work")

        def loop():
            return tf.while_loop(lambda t: t < 9, lambda t: [t + work], [0.0])[0]

        tf.cond(p, lambda: tf.cond(p, loop, lambda: 0.0, name="inner"), lambda: 1.0, name="outer")

    model = assert_pass_contract(graph_def(build), "sink_into_branches", verify=False)
    assert sunk_names(model) == ["work_tfg_cf_sunk_outer_tfg_cf_sunk_inner"]


def colocated(x):
    with v1.colocate_with(x):
        return tf.exp(x)


@tf.custom_gradient
def custom_gradient(x):
    return x, lambda dy: 2 * dy


STAYING = {
    "random": lambda x: tf.random.uniform([]),
    "checked": lambda x: tf.debugging.check_numerics(x, ""),
    "impure call": lambda x: function(lambda: tf.random.uniform([]))(),
    "tpu": lambda x: tf.raw_ops.TPUReplicatedInput(inputs=[x]),
    "conditional": lambda x: tf.cond(x > 0, lambda: x, lambda: -x),
    "colocated": colocated,
    "custom gradient": lambda x: custom_gradient(x),
}


@pytest.mark.parametrize("kind", STAYING)
def test_what_must_not_sink(kind):
    def build():
        conditional(placeholder("p", tf.bool), tf.sin(STAYING[kind](placeholder("x")), "sin"))

    model = model_of(build, outputs="if_y")
    report = gr.run(model, "sink_into_branches")
    moved = {n.op for f in model.functions.values() for n in f if "_sunk_" in n.name}
    assert moved - {"Identity"} == {"Sin"}
    assert len(reasons(report)) == 1


def test_what_anything_else_needs_stays():
    def build():
        x = placeholder("x")
        selected, both, awaited = tf.exp(x), tf.sin(x), tf.cos(x)
        tf.group(awaited)
        tf.cond(selected > 1, lambda: selected + both + awaited, lambda: both)

    assert not gr.run(model_of(build), "sink_into_branches").changed


def test_control_order_holds_and_a_shared_branch_is_copied():
    def build():
        x, p = placeholder("x"), placeholder("p", tf.bool)
        counter = v1.get_variable("counter", initializer=0.0, use_resource=True)
        with tf.control_dependencies([counter.assign_add(1.0)]):
            work = tf.exp(x, "work")
        conditional(p, work)
        tf.identity(counter.read_value(), "count")

    model = model_of(build)
    graph = model.graph
    twin = graph.copy([graph["if"]])[graph["if"]]
    twin.set_input(1, graph.value("x"))
    gr.run(model, "sink_into_branches")
    assert sunk_names(model) == ["work_tfg_cf_sunk_if"]
    with graph_session(model.to_proto()) as session:
        session.run("counter/Assign")
        results = [session.run("if_y:0", {"x:0": 0, "p:0": p}) for p in (True, False)]
        assert (results, session.run("count:0")) == ([1, 0], 2)
        assert session.run(twin.outputs[0].name, {"x:0": 5, "p:0": True}) == 5


def test_a_device_index_gains_no_second_case_reader():
    def build():
        index = device_index("")
        work = tf.cast(index, tf.float32)
        tf.identity(tf.switch_case(index, [lambda: 0.0, lambda: work]), "y")

    model = model_of(build)
    gr.run(model, "sink_into_branches")
    assert [node.use_count for node in model.graph.find("DeviceIndex")] == [1, 1]
    assert run_graph(model.to_proto(), "y:0") == 1


def test_recursive_branches_do_not_hang():
    model = model_of(lambda: conditional(placeholder("p", tf.bool), tf.exp(placeholder("x"))))
    branch = gr.Call.of(model.graph["if"]).functions[0]
    branch.add(branch.name, branch.arguments)
    assert "recursive" in reasons(gr.run(model))["if"]
    assert len(nodes_of(model, "Exp")) == 1


def test_a_device_that_a_conditional_ignored_is_no_constraint_once_it_is_folded():
    def build():
        count = tf.Variable(1.0, name="count")

        @tf.function(autograph=False)
        def branch(x):
            count.assign_add(x)
            with tf.device("/job:elsewhere"):
                return tf.sin(x)

        traced = branch.get_concrete_function(tf.TensorSpec([]))
        traced.add_to_graph()
        inputs = [tf.compat.v1.placeholder(tf.float32, [], "x"), *traced.captured_inputs]
        tf.raw_ops.Case(
            branch_index=0, input=inputs, Tout=[tf.float32], branches=[traced], name="y"
        )

    before = graph_def(build)
    for message in (before, gr.rewrite(before, "fold_branches")):
        with graph_session(message, soft_placement=False, grappler=False) as session:
            session.run("count/Assign")
            assert session.run("y:0", {"x:0": 0}) == 0
