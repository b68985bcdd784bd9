"""The edits of the graph view, and the faults that they rule out."""

import contextlib

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, model_of, placeholder
from tests.support.loaders import run_graph
from tests.support.tf1 import switch_and_merge

v1 = tf.compat.v1


@contextlib.contextmanager
def refused(model, message):
    before = model.to_proto()
    with pytest.raises(gr.EditError, match=message):
        yield
    assert model.to_proto() == before


def names(nodes):
    return [node.name for node in nodes]


def double_negation(**interface):
    def build():
        first, second = tf.no_op("first"), tf.no_op("second")
        x = placeholder("x")
        with tf.control_dependencies([first]):
            inner = tf.negative(x, "inner")
        with tf.control_dependencies([second]), tf.device("/cpu:1"):
            outer = tf.negative(inner, "outer")
        tf.exp(outer, "y")

    return model_of(build, **interface)


def test_replace_carries_the_control_edges_of_every_bypassed_node():
    model = double_negation()
    graph = model.graph
    graph.replace(graph["outer"], graph["x"].outputs)
    carrier = graph["y"].inputs[0].node
    assert (carrier.op, carrier.device) == ("Identity", "/device:CPU:1")
    assert sorted(names(carrier.control_inputs)) == ["first", "second"]
    assert "inner" not in graph
    assert run_graph(model.to_proto(), "y:0", {"x:0": 0}) == 1


def test_replace_refuses_to_bypass_a_fed_node():
    model = double_negation(inputs=["inner"])
    with refused(model, "'inner' can be fed"):
        model.graph.replace(model.graph["outer"], model.graph["x"].outputs)


def test_a_placeholder_with_default_is_not_a_constant():
    model = model_of(lambda: tf.identity(v1.placeholder_with_default(1.0, [], "p"), "y"))
    assert model.graph.value("y").constant is None


def test_an_output_keeps_its_name():
    model = model_of(lambda: tf.identity(tf.negative(tf.negative(placeholder("x"))), "y"))
    graph = model.graph
    with refused(model, "'y' must stay: the list of outputs"):
        graph.replace(graph["y"], graph["y"].inputs)
    graph.replace(graph["y"], graph["x"].outputs)
    assert [(node.name, node.op) for node in graph] == [("x", "Placeholder"), ("y", "Identity")]
    graph.replace(graph["y"], graph.add("Square", graph["x"].outputs, name="other"))
    assert run_graph(model.to_proto(), "y:0", {"x:0": 3}) == 9


def test_wrong_edits_are_refused_whole():
    model, other = double_negation(), double_negation()
    graph = model.graph
    edits = {
        "'y' uses it": lambda: graph.remove(graph["outer"]),
        "the list of outputs names it": lambda: graph.remove(graph["y"]),
        "cannot be renamed": lambda: setattr(graph["y"], "name", "z"),
        "is taken": lambda: setattr(graph["inner"], "name", "outer"),
        "not a legal": lambda: setattr(graph["inner"], "name", "_a b"),
        "another graph": lambda: graph["y"].set_input(0, other.graph.value("x")),
        "itself": lambda: graph["y"].set_input(0, graph.value("y")),
        "takes 2 inputs": lambda: graph.add("AddV2", [graph.value("x")]),
        "no op or function": lambda: graph.add("Nonsense"),
        "has 1 outputs": lambda: graph.replace(graph["outer"], []),
        "cannot depend on": lambda: graph.replace(graph["outer"], graph["y"]),
    }
    for message, edit in edits.items():
        with refused(model, message):
            edit()
    integer = graph.add_constant(1)
    with refused(model, "int32 and cannot stand for"):
        graph.replace(graph["outer"], integer)


def test_an_edit_that_makes_a_cycle_stops_the_write():
    model = double_negation()
    model.graph["inner"].set_input(0, model.graph.value("y"))
    with pytest.raises(gr.ModelError, match="cycle"):
        model.to_proto()


def test_faults_of_the_input_do_not_stop_the_write():
    message = double_negation().to_proto()
    message.node[3].input.append("^absent")
    model = gr.from_proto(message)
    model.graph["inner"].name = "renamed"
    assert [problem.kind for problem in model.check()] == ["dangling_input"]
    assert list(model.to_proto().node[3].input) == ["x", "^first", "^absent"]


def test_op_and_inputs_can_change():
    model = model_of(lambda: tf.add_n([placeholder("a"), placeholder("b")], "y"))
    y, a = model.graph["y"], model.graph.value("a")
    y.inputs = [a, a, a]
    assert run_graph(model.to_proto(), "y:0", {"a:0": 2}) == 6
    y.inputs = [a, a]
    y.op = "Pow"
    assert "N" not in y.attrs
    assert run_graph(model.to_proto(), "y:0", {"a:0": 3}) == 27
    with refused(model, "still needed as float32"):
        y.op = "Less"


def colocated_pair():
    def build():
        anchor = tf.identity(tf.constant(1.0), "anchor")
        with v1.colocate_with(anchor):
            follower = tf.add(anchor, 1, "follower")
        tf.identity(follower, "y")

    return model_of(build)


def test_colocation_follows_renames_and_holds_its_anchor():
    model = colocated_pair()
    graph = model.graph
    with refused(model, "colocated"):
        graph.replace(graph["anchor"], graph["anchor"].inputs)
    graph["anchor"].name, graph["follower"].name = "a", "f"
    assert graph["f"].attrs["_class"] == ["loc:@a"]
    graph.replace(graph["a"], graph.add_constant(5.0, name="five"))
    assert graph["f"].attrs["_class"] == ["loc:@five"]
    assert run_graph(model.to_proto(), "y:0") == 6


def test_copies_are_colocated_with_each_other():
    graph = colocated_pair().graph
    anchor, follower = graph["anchor"], graph["follower"]
    copies = graph.copy([anchor, follower])
    assert copies[follower].colocated_with == (copies[anchor],)


def test_a_control_edge_on_a_switch_port_goes_through_an_identity():
    model = model_of(lambda: tf.raw_ops.Switch(data=1.0, pred=placeholder("p", tf.bool), name="s"))
    graph = model.graph
    (anchor,) = graph.control_edges_for([graph.value("s:1")])
    assert (anchor.op, anchor.inputs) == ("Identity", (graph.value("s:1"),))
    assert graph.control_edges_for([graph.value("s:1")]) == [anchor]


def test_the_pivot_of_a_tf1_cond_stays():
    with switch_and_merge():
        model = model_of(
            lambda: tf.identity(
                tf.cond(placeholder("p", tf.bool), lambda: tf.constant(1), lambda: tf.constant(2)),
                "y",
            ),
            outputs=["y"],
        )
    pivot = model.graph["cond/switch_t"]
    with refused(model, "cannot name a tensor"):
        model.graph.replace(pivot, pivot.inputs)


def summing_loop():
    step = tf.constant(2.0, name="step")
    x = placeholder("x")
    _, total = tf.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t * x + step), (0, 0.0))
    tf.identity(total, "y")


def test_a_loop_survives_the_replacement_of_an_outer_constant():
    with switch_and_merge():
        model = model_of(summing_loop, outputs=["y"])
    model.graph.replace(model.graph["step"], model.graph.add_constant(5.0))
    assert run_graph(model.to_proto(), "y:0", {"x:0": 1}) == 15


def negating_loop():
    _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, -y), [0, placeholder("x")])
    tf.negative(y, "y")


def test_a_new_constant_joins_the_loop_of_the_node_that_it_helps_replace():
    with switch_and_merge():
        model = model_of(negating_loop, outputs=["y"])
    graph = model.graph
    for node in graph.find("Neg"):
        graph.replace(node, graph.add("Mul", [*node.inputs, *graph.add_constant(-1.0).outputs]))
    assert run_graph(model.to_proto(), "y:0", {"x:0": 2}) == 2
    assert not graph["y"].inputs[1].node.control_inputs


def test_an_edge_across_the_border_of_a_loop_stops_the_write():
    with switch_and_merge():
        model = model_of(negating_loop, outputs=["y"])
    assert not model.check()
    model.graph["while/Less"].set_input(1, model.graph.add_constant(5).outputs[0])
    with pytest.raises(gr.ModelError, match=r"'while/Less'.* not in the same TF1 loop"):
        model.to_proto()


def test_a_replacement_that_can_be_fed_does_not_stand_for_its_own_control_inputs():
    def build():
        with tf.control_dependencies([tf.Assert(placeholder("ok", tf.bool), ["not ok"])]):
            tf.exp(tf.negative(tf.negative(tf.abs(placeholder("x"), "fed")), "outer"), "y")

    model = model_of(build, inputs=["fed", "ok"])
    model.graph.replace(model.graph["outer"], model.graph["fed"].outputs)
    assert model.graph["y"].inputs[0].node.control_inputs == model.graph["fed"].control_inputs


def test_a_copied_loop_has_its_own_frame():
    with switch_and_merge():
        model = model_of(summing_loop, outputs=["y"])
    graph = model.graph
    copies = graph.copy(
        [n for n in graph if n.name not in ("x", "step")], rename=lambda n: f"b/{n}"
    )
    assert len({node.attrs["frame_name"] for node in graph.find("Enter")}) == 2
    fetches = ["y:0", copies[graph["y"]].outputs[0].name]
    assert run_graph(model.to_proto(), fetches, {"x:0": 1}) == [6, 6]


def test_collections_follow_edits_so_that_gradients_still_build():
    with switch_and_merge(), tf.Graph().as_default():
        summing_loop()
        v1.get_variable("v", initializer=1.0, use_resource=False)
        v1.add_to_collection("product", v1.get_default_graph().get_tensor_by_name("while/mul:0"))
        model = gr.from_proto(v1.train.export_meta_graph(), outputs=["y"])
    graph = model.graph
    product = graph["while/mul"]
    graph.replace(product, graph.add("Mul", product.inputs[::-1], name="swapped"))
    with refused(model, "the collection '.*variables' names it"):
        graph.remove(graph["v/read"])
    for node in graph:
        if not node.is_pinned:
            node.name = f"new/{node.name}"

    with switch_and_merge(), v1.Session(graph=tf.Graph()) as session:
        v1.train.import_meta_graph(model.to_proto())
        assert v1.get_collection("product")[0].name == "new/swapped:0"
        assert v1.global_variables()[0].name == "new/v:0"
        x, y = map(session.graph.get_tensor_by_name, ["x:0", "y:0"])
        assert session.run(tf.gradients(y, x), {x: 1}) == [6]


def test_bookkeeping_can_be_dropped_with_its_nodes():
    with tf.Graph().as_default():
        v1.get_variable("v", initializer=1.0)
        placeholder("x")
        model = gr.from_proto(v1.train.export_meta_graph(), outputs=["x"])
    model.graph.remove(*(n for n in model.graph if n.name != "x"), drop_bookkeeping=True)
    assert not model.to_proto().collection_def


def test_names_in_an_opaque_collection_are_pinned():
    with tf.Graph().as_default():
        tf.exp(tf.negative(placeholder("x"), "inner"), "y")
        meta = v1.train.export_meta_graph()
    meta.collection_def["theirs"].any_list.value.add().Pack(v1.TensorInfo(name="inner:0"))
    assert gr.from_proto(meta).graph["inner"].is_pinned


def test_a_deep_graph_in_reverse_order_needs_no_recursion():
    message = graph_def(lambda: placeholder("n0"))
    for index in reversed(range(1, 5000)):
        message.node.add(name=f"n{index}", op="Neg", input=[f"n{index - 1}"]).attr["T"].type = 1
    model = gr.from_proto(message)
    model.graph.replace(model.graph["n4999"], model.graph["n0"].outputs)
    assert names(gr.from_proto(model.to_proto()).graph) == ["n0", "n4999"]


def identity_chain(**interface):
    def build():
        tf.constant(2.0, name="other")
        link = tf.constant(1.0, name="first")
        for index in range(4):
            link = tf.identity(link, f"link{index}")

    return model_of(build, outputs=["link3"], **interface)


def test_a_constant_behind_identities_follows_edits_along_the_chain():
    graph = identity_chain().graph
    end = graph.value("link3")
    assert end.constant.numpy() == 1
    graph["link1"].set_input(0, graph.value("other"))
    assert end.constant.numpy() == 2
    graph["other"].attrs["value"] = 3.0
    assert end.constant.numpy() == 3
    graph["link2"].op = "Neg"
    assert end.constant is None
    graph["link2"].op = "Identity"
    assert end.constant.numpy() == 3


def test_a_constant_behind_identities_ends_where_one_is_an_input():
    model = identity_chain(inputs=["link1"])
    assert model.graph.value("link3").constant is None
    assert model.graph.value("link0").constant.numpy() == 1


@pytest.mark.parametrize("interface", [{}, {"outputs": ["y"]}, {"inputs": ["inner:0"]}])
def test_the_interface_is_that_of_the_input_whenever_it_is_first_asked_for(interface):
    early, late = double_negation(**interface), double_negation(**interface)
    expected = [value.name for value in (*early.inputs, *early.outputs)]
    assert gr.run(late, "clear_devices").passes[0].nodes_changed == 1
    late.graph.add_constant(1.0, name="unread")
    assert [value.name for value in (*late.inputs, *late.outputs)] == expected
    assert late.graph["y"].is_pinned


@pytest.mark.parametrize("name", ["z", "y:1", "first:0"])
def test_a_wrong_output_is_refused_on_loading(name):
    with pytest.raises(gr.UsageError, match="There is no"):
        double_negation(outputs=[name])


def test_nodes_are_forwarded_together_though_one_leaves_another_unused():
    def build():
        x = placeholder("x", shape=[None])
        tf.reshape(x, tf.shape(tf.negative(x), name="shape"), name="y")

    model = gr.from_proto(graph_def(build), outputs=["y"])
    graph, x = model.graph, model.graph.value("x")
    graph.forward({graph["y"]: x, graph["shape"]: gr.Builder(graph).Shape(x)})
    assert names(graph) == ["x", "y"]
