import dataclasses
import json

import pytest
import tensorflow as tf
from google.protobuf import json_format

import graphrewrite as gr
from graphrewrite.pipeline import report_pb2
from tests.support.graphs import model_of, placeholder, reasons


@gr.rule("Neg")
def cancel_double_negation(node: gr.Node, ctx: gr.Context) -> None:
    match node:
        case gr.Node("Neg", [gr.Value(gr.Node("Neg", [x]))]):
            node.graph.replace(node, [x])


def negate(x, times):
    for index in range(times):
        x = tf.negative(x, f"n{index}")
    return x


def negations(times, **interface):
    return model_of(lambda: tf.exp(negate(placeholder("x"), times), "y"), **interface)


def test_rules_reach_a_fixed_point_in_every_graph():
    inner = tf.function(lambda x: negate(x, 4), autograph=False)
    model = model_of(lambda: inner(negate(placeholder("x"), 7)))
    (entry,) = gr.run(model, [gr.Rules([cancel_double_negation])]).passes
    assert [len(list(graph.find("Neg"))) for graph in model.graphs] == [1, 0]
    assert (entry.changed, entry.nodes_removed, entry.nodes_added) == (True, 10, 0)


def test_an_edit_costs_its_neighbours_and_one_more_sweep():
    visits = []

    @gr.rule("Neg")
    def rename_one(node, ctx):
        visits.append(node.name)
        if node.name == "n90":
            node.name = "renamed"

    gr.run(negations(100), [gr.Rules([rename_one])])
    assert len(visits) == 100 + 1 + 100


def test_a_refusal_is_a_skip_and_leaves_nothing_behind():
    @gr.rule("Neg")
    def to_constant(node, ctx):
        node.graph.replace(node, node.graph.add_constant(0.0))

    model = negations(1)
    before = model.to_proto()
    report = gr.run(model, [gr.Rules([to_constant])])
    assert reasons(report) == {"n0": "'x' can be fed, so it cannot be bypassed"}
    assert not report.changed and model.to_proto() == before


def test_a_refusal_after_half_a_rewrite_fails_the_pass():
    @gr.rule("Neg")
    def half_done(node, ctx):
        node.op = "Abs"
        node.graph.remove(node)

    with pytest.raises(gr.PassError, match="node 'n0': an edit was refused after others"):
        gr.run(negations(1), [gr.Rules([half_done])])


def test_rules_that_never_settle_are_named():
    @gr.rule("Neg", "Abs")
    def flip(node, ctx):
        node.op = "Abs" if node.op == "Neg" else "Neg"

    with pytest.raises(gr.PassError, match=r"still fire: flip$"):
        gr.run(negations(1), [gr.Rules([cancel_double_negation, flip])])


def test_a_failed_pass_is_named_and_its_model_is_never_written(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class DivideByZero(gr.GraphPass):
        def run(self, graph, ctx):
            if graph.name:
                ctx.count("quotient", 1 // 0)

    model = model_of(lambda: tf.function(lambda x: -x, autograph=False)(placeholder("x")))
    with pytest.raises(gr.PassError, match=r"divide_by_zero failed: function '__inference.*Zero"):
        gr.run(model, [DivideByZero()])
    for write in (model.to_proto, lambda: gr.save(model, tmp_path / "out.pb")):
        with pytest.raises(gr.ModelError, match="divide_by_zero did not finish"):
            write()
    assert not list(tmp_path.iterdir())


def test_the_report_is_the_json_of_its_message():
    report = gr.run(negations(2, inputs="n0"), ["prepare", gr.Rules([cancel_double_negation])])
    message = json_format.Parse(json.dumps(report.to_dict()), report_pb2.Report())
    assert len(message.passes) == 6
    assert message.passes[-1].skips[0].node == "n1"
    assert set(report.to_dict()["passes"][0]) == set(message.passes[0].DESCRIPTOR.fields_by_name)


def test_rewrite_returns_a_new_message():
    message = negations(2).to_proto()
    result = gr.rewrite(message, [gr.Rules([cancel_double_negation])], outputs=["y:0"])
    assert type(result) is tf.compat.v1.GraphDef
    assert (len(message.node), len(result.node)) == (4, 2)


def test_a_wrong_kind_of_argument_is_named():
    with pytest.raises(gr.UsageError, match=r"not a str. Use load"):
        gr.run("export/")
    with pytest.raises(gr.UsageError, match="Give an instance"):
        gr.run(gr.from_proto(tf.compat.v1.GraphDef()), gr.passes.Prune)


def test_a_rule_for_an_op_that_does_not_exist_is_pointed_out():
    rules = gr.Rules([gr.rule("neg")(cancel_double_negation.function), cancel_double_negation])
    report = gr.run(negations(2), rules)
    assert report.passes[0].warnings == (
        "The rule cancel_double_negation is for 'neg', and there is no such op.",
    )
    assert "no such op" in str(report) and "Nodes: 4 -> 2" in str(report)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda model: gr.run(model, gr.passes.KeepSignatures(names="one")), "takes Sequence"),
        (lambda model: gr.run(model, gr.passes.InlineFunctions(protected="no")), "takes bool"),
        (lambda model: gr.save(model.to_proto(), "out"), "Expected a Model"),
        (lambda model: gr.load(model.to_proto()), "Expected a path"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(slip, message):
    with pytest.raises(gr.UsageError, match=message):
        slip(negations(1))


@pytest.mark.parametrize("depth", [3, 8])
def test_a_rule_sees_an_edit_however_deep_its_pattern_is(depth):
    @gr.rule("Exp")
    def deep(node, ctx):
        if any(producer.op == "Relu" for producer in gr.ancestors([node])):
            node.op = "Log"

    @gr.rule("Softplus")
    def enabling(node, ctx):
        node.op = "Relu"

    def build():
        h = tf.nn.softplus(placeholder("x"))
        for _ in range(depth):
            h = tf.tanh(h)
        tf.exp(h, name="y")

    model = model_of(build)
    gr.run(model, [gr.Rules([enabling, deep])])
    assert model.graph["y"].op == "Log"


def test_passes_that_never_settle_are_named():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flip(gr.GraphPass):
        to: str

        def run(self, graph, ctx):
            graph["y"].op = self.to

    model = model_of(lambda: tf.negative(placeholder("x"), name="y"))
    report = gr.run(model, [gr.UntilStable([Flip(to="Abs"), Flip(to="Neg")])])
    [warning] = [warning for entry in report.passes for warning in entry.warnings]
    assert "still change the model: flip" in warning
