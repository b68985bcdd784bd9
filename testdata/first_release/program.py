"""A user's export step, written for graphrewrite 0.1.0: `program.py IN OUT`."""

import json
import sys
from dataclasses import dataclass

import graphrewrite as gr


@gr.rule("Neg")
def cancel_double_negation(node: gr.Node, ctx: gr.Context) -> None:
    match node:
        case gr.Node("Neg", [gr.Value(gr.Node("Neg", [x]))]):
            node.graph.replace(node, [x])


@dataclass(frozen=True, kw_only=True)
class RemoveStopGradients(gr.GraphPass):
    """Removes StopGradient nodes."""

    guarantee = "inference"

    def run(self, graph: gr.Graph, ctx: gr.Context) -> None:
        for node in graph.find("StopGradient"):
            with ctx.attempt(node):
                graph.replace(node, node.inputs)
                ctx.count("removed")


def main(source, target):
    model = gr.load(source, tags="serve")
    passes = [RemoveStopGradients(), gr.Rules([cancel_double_negation]), "clear_devices"]
    report = gr.run(model, [*passes, gr.passes.Serve(device="CPU")])
    gr.save(model, target, overwrite=True)
    try:
        gr.run(model, "no_such_pass")
    except gr.UsageError as error:
        refusal = type(error).__name__
    ops = {node.op for graph in model.graphs for node in graph.nodes}
    signature = model.signatures["serving_default"]
    facts = {
        "removed": report.passes[0].counts["removed"],
        "left": sorted(ops & {"Neg", "StopGradient"}),
        "inputs": {key: f"{t.dtype}{t.shape}" for key, t in signature.inputs.items()},
        "problems": [str(problem) for problem in model.check()],
        "verification": gr.verify(source, target).to_dict()["outcome"],
        "refusal": refusal,
    }
    print(json.dumps(facts, sort_keys=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
