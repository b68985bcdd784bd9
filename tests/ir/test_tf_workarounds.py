"""Each test shows a TensorFlow bug beside its workaround, and fails once the bug is fixed."""

import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import graph_session, run_graph

pytestmark = pytest.mark.skipif(
    tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22), reason="the bugs are known for 2.22"
)


@gr.rule("Neg")
def touch(node, ctx):
    """The workarounds apply to the graphs that a pass has edited."""
    node.op = "Abs"


def with_workarounds(message):
    return gr.rewrite(message, [gr.Rules([touch])])


def doubled(x, flag):
    false, true = tf.raw_ops.Switch(data=x, pred=flag)
    return tf.raw_ops.Merge(inputs=[false, tf.raw_ops.AddN(inputs=[true, true])])[0]


def doubled_in_a_branch(x, flag):
    return tf.cond(flag, lambda: x * 1 + x, lambda: x)


def doubled_in_a_loop(x, flag):
    return tf.while_loop(lambda go, _: go, lambda go, x: (~go, x * 1 + x), [flag, x])[1]


def doubled_in_a_longer_sum(x, flag):
    return tf.cond(flag, lambda: x + tf.floor(x[0] / 4) + x, lambda: x)


@pytest.mark.parametrize(
    "double", [doubled, doubled_in_a_branch, doubled_in_a_loop, doubled_in_a_longer_sum]
)
def test_grappler_moves_the_factor_of_a_doubled_switch_output_to_the_other_branch(double):
    def build():
        x, flag = tf.reshape(placeholder("x"), [1]), placeholder("flag", tf.bool)
        tf.identity(double(x, flag), name="y")
        tf.negative(x)

    before, feeds = graph_def(build), {"x:0": 3, "flag:0": True}
    assert run_graph(with_workarounds(before), "y:0", feeds) == 6
    with pytest.raises(tf.errors.OpError):
        run_graph(before, "y:0", feeds)


def test_grappler_loses_the_effects_of_a_case_that_it_folds():
    def build():
        count = tf.Variable(0, name="count")

        @tf.function(autograph=False)
        def step():
            count.assign_add(1)
            return 1.0

        branch = step.get_concrete_function()
        branch.add_to_graph()
        case = tf.raw_ops.Case(
            branch_index=0, input=branch.captured_inputs, Tout=[tf.float32], branches=[branch]
        )
        with tf.control_dependencies(case):
            tf.identity(count.read_value(), name="y")
        tf.negative(placeholder("x"))

    def count_after_one_run(message):
        with graph_session(message) as session:
            session.run("count/Assign")
            return session.run("y:0")

    before = graph_def(build)
    assert count_after_one_run(with_workarounds(before)) == 1
    assert count_after_one_run(before) == 0


def test_the_nodes_of_a_workaround_get_obfuscated_names_too():
    def build():
        _, true = tf.raw_ops.Switch(data=placeholder("x"), pred=placeholder("p", tf.bool))
        tf.raw_ops.AddN(inputs=[true, true], name="y")

    after = gr.rewrite(graph_def(build), "obfuscate_names", outputs=["y"])
    assert {node.op: node.name for node in after.node}["Identity"] in "01"


def test_grappler_drops_a_control_edge_that_a_path_through_a_feed_implies():
    def build():
        count = tf.Variable(0, name="count")
        update = count.assign_add(1, read_value=False)
        with tf.control_dependencies([update]):
            inner = tf.sin(tf.constant(1.0) + placeholder("x"), "inner")
        with tf.control_dependencies([update]):
            tf.negative(inner, "y")
        tf.identity(count.read_value(), name="calls")

    def count_after_one_run(message):
        with graph_session(message) as session:
            session.run("count/Assign")
            session.run("y:0", {"inner:0": 1, "x:0": 1})
            return session.run("calls:0")

    before = graph_def(build)
    after = gr.rewrite(before, [gr.Rules([touch])], inputs=["x", "inner"])
    assert count_after_one_run(after) == 1
    assert count_after_one_run(before) == 0


def test_grappler_loses_the_effects_of_a_call_that_only_a_reader_waits_for():
    def build():
        count = tf.Variable(0, name="count")

        @tf.function(autograph=False)
        def inner(x):
            count.assign_add(1)
            return x + x

        @tf.function(autograph=False, experimental_attributes={"_noinline": True})
        def outer(x):
            return tf.sin(tf.negative(inner(x)))

        tf.identity(outer(placeholder("x")), name="y")
        tf.identity(count.read_value(), name="total")

    def count_after_one_run(message):
        with graph_session(message, inlining=True) as session:
            session.run("count/Assign")
            session.run("y:0", {"x:0": 1})
            return session.run("total:0")

    model = gr.from_proto(graph_def(build))
    for graph in model.graphs:
        for result in graph.results if graph is not model.graph else ():
            result.node.control_inputs = ()
        for reader in graph.find("Neg"):
            reader.add_control_inputs([reader.inputs[0].node])
            graph.control_outputs = [reader]
    before = model.to_proto()
    assert count_after_one_run(with_workarounds(before)) == 1
    assert count_after_one_run(before) == 0


@pytest.mark.parametrize("op", ["If", "StatelessCase"])
def test_grappler_loses_the_effects_before_an_operand_that_no_branch_reads(op):
    def build():
        count, x = tf.Variable(0, name="count"), placeholder("x")
        update = tf.raw_ops.AssignAddVariableOp(resource=count.handle, value=1)
        with tf.control_dependencies([update]):
            operands = {"input": [x, count.read_value()], "Tout": [tf.float32]}
        branch = tf.function(lambda x, _: x * x).get_concrete_function(*operands["input"])
        branch.add_to_graph()
        if op == "If":
            (y,) = tf.raw_ops.If(cond=x > 0, then_branch=branch, else_branch=branch, **operands)
        else:
            index = tf.cast(x, tf.int32)
            (y,) = tf.raw_ops.StatelessCase(branch_index=index, branches=[branch] * 2, **operands)
        with tf.control_dependencies([update]):
            tf.negative(y, name="y")
        tf.identity(count.read_value(), name="total")

    def count_after_one_run(message):
        with graph_session(message) as session:
            session.run("count/Assign")
            session.run("y:0", {"x:0": 1})
            return session.run("total:0")

    before = graph_def(build)
    assert count_after_one_run(with_workarounds(before)) == 1
    assert count_after_one_run(before) == 0


def test_grappler_reads_past_a_negation_that_is_fed():
    def build(subtract):
        x = placeholder("x")
        tf.floor(subtract(tf.sin(x), tf.negative(tf.cos(x), "inner")), "y")

    options = {"autograph": False, "experimental_attributes": {"_noinline": True}}
    protected = tf.function(lambda a, b: a - b, **options)
    before, feeds = graph_def(lambda: build(protected)), {"x:0": 0, "inner:0": 5}
    after = gr.rewrite(before, "inline_functions(protected=True)", inputs=["x", "inner"])
    assert run_graph(before, "y:0", feeds) == run_graph(after, "y:0", feeds) == -5
    assert run_graph(graph_def(lambda: build(tf.subtract)), "y:0", feeds) == 1
