from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    DType,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Rules,
    UsageError,
)
from graphrewrite.passes.folding._dropout import fold_dropout_mask
from graphrewrite.transforms.const_eval.batch_functions import enter_batch_functions
from graphrewrite.transforms.const_eval.evaluator import DEFAULT_MAX_GROWTH, Evaluator
from graphrewrite.transforms.const_eval.static_shapes import fold_static_shapes


@dataclass(frozen=True, kw_only=True)
class FoldConstants(ModelPass):
    """Computes ahead of time whatever does not depend on an input.

    A node whose inputs are all constant becomes a Const, computed by TensorFlow's own CPU kernel.
    So does arithmetic on the dimensions that are the same on every run, which are inferred anew
    and never taken from recorded shapes. A Reshape whose target has one unknown size gets a
    constant target with -1. A PlaceholderWithDefault that is not an input of the model takes its
    constant default. The random mask of a dropout that keeps everything becomes a Fill. The
    constants that a BatchFunction captures move into its function. The new constants wait for all
    that the old nodes waited for.

    Ops that have effects, read files, draw random numbers or quantize are never run. A node also
    stays if its kernel fails, or if the size of its result cannot be told beforehand. Identity
    nodes are read through, and left to `remove_identities`. Weights of 16 bits or fewer are never
    expanded, so a compressed model stays compressed.

    Options:
        max_growth_bytes: How much larger than the constants that it frees one node's result may be.
        trust_batch_size: Also fold a batch size of 1 that an input declares. Leave it off for TF
            Serving, whose batching concatenates requests whatever the input declares.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    max_growth_bytes: int = DEFAULT_MAX_GROWTH
    trust_batch_size: bool = False

    def __post_init__(self) -> None:
        if self.max_growth_bytes < 0:
            raise UsageError("max_growth_bytes cannot be negative.")

    def run(self, model: Model, ctx: Context) -> None:
        for graph in model.graphs:
            _take_defaults(graph, ctx)
        may_go_on = True
        while may_go_on:
            fold_static_shapes(model, ctx, trust_batch_size=self.trust_batch_size)
            may_go_on = False
            for graph in model.graphs:
                evaluator = Evaluator(graph, ctx, self.max_growth_bytes)
                evaluator.fold(graph.sorted())
                may_go_on |= _take_defaults(graph, ctx) or evaluator.reveals_shapes
                may_go_on |= _fold_dropout(graph, ctx) | enter_batch_functions(graph)
        _warn_of_training_switches(model.graph, ctx)


def _take_defaults(graph: Graph, ctx: Context) -> bool:
    undeclared = [node for node in graph.find("PlaceholderWithDefault") if not node.named_by]
    settled = [node for node in undeclared if len(node.inputs) == 1 and node.inputs[0].constant]
    for node in settled:
        node.op = "Identity"
        ctx.count("defaults taken")
    return bool(settled)


def _fold_dropout(graph: Graph, ctx: Context) -> bool:
    randoms = list(graph.find("RandomUniform"))
    if randoms:
        Rules([fold_dropout_mask]).run(graph, ctx)
    return any(node.op != "RandomUniform" for node in randoms)


def _warn_of_training_switches(graph: Graph, ctx: Context) -> None:
    """A flag such as Keras's learning phase keeps both branches alive while it is an input."""
    for node in graph.find("PlaceholderWithDefault"):
        default = node.inputs[0].constant if node.inputs else None
        if default and default.dtype is DType.BOOL and not default.shape and node.consumers:
            values = {node.name: default.numpy().item()}
            ctx.warn(
                f"The flag '{node.name}' is an input, so what depends on it is not folded. If "
                f"callers never feed it, run bind_inputs(values={values}) first."
            )
