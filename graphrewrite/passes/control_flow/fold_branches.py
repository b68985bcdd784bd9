from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from graphrewrite.analysis.calls import CallGraph
from graphrewrite.analysis.effects import Effects, loose_effects
from graphrewrite.ir.core.calls import Call, CallKind, function_refs
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.journal import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import first_error
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.attr_names import COLOCATION, KEPT_BY_GRAPPLER, LOWERED, READ_ONLY_INPUTS
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.passes.control_flow.v1_conditionals import fold_switches
from graphrewrite.passes.functions.fencing import Fencer
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.passes import ModelPass

_NOT_FOR_CALLS = (COLOCATION, LOWERED, KEPT_BY_GRAPPLER, "_xla_propagate_compile_time_consts")
# The types of scalar that If's kernel can test.
_TESTABLE = frozenset(
    {DType.BOOL, DType.STRING, DType.FLOAT32, DType.FLOAT64}
    | {DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64}
)


@dataclass(frozen=True, kw_only=True)
class FoldBranches(ModelPass):
    """Replaces a conditional whose choice is constant with the chosen branch.

    An If or Case whose selector is a constant, also through Identity nodes, becomes a call of the
    branch that it would take. A scalar predicate is true when it is not zero or empty, and any
    other when it has elements. An index out of range means the last branch. Functions that this
    leaves unused are removed. TensorFlow may inline the call, so where the conditional ran as one
    step, control edges now keep its effects in order. In a graph that is imported into a Session,
    `tf.gradients` knows few ops inside a call, and no custom gradients; to train there, follow with
    `inline_functions`.

    A TF1 Switch with a constant predicate, and the Merge behind it, become Identity nodes of the
    same names, and the branch that is never taken goes, loops included. Effects outside the
    conditional still run, even if only that branch read them. A dead node stays if the model names
    it, so fetching it fails as it did before.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if not any(
            any(graph.find(*op_families.IFS, *op_families.CASES, *op_families.SWITCHES))
            for graph in model.graphs
        ):
            return
        effects, calls = Effects(model), CallGraph(model)
        misplacing = calls.placing_xla_with_state()
        # Folding in a branch can rid it of the effects that would keep it from being called.
        for graph in dict.fromkeys([*calls.callees_first(), *model.graphs]):
            fold_switches(graph, effects, ctx)
            with recording(model) as changes:
                fold_conditionals(
                    graph.find(*op_families.IFS, *op_families.CASES), misplacing, effects, ctx
                )
            if changes:  # A dead selector may have lost its last reader.
                fold_switches(graph, effects, ctx)


def fold_conditionals(
    nodes: Iterable[Node], misplacing: Container[Graph], effects: Effects, ctx: Context
) -> None:
    """`misplacing` are the functions that may work only as long as their devices are ignored."""
    fencer = Fencer(effects)
    for call in filter(None, map(Call.of, nodes)):
        if selector := call.selector.constant:
            with ctx.attempt(call.node):
                _fold(call, selector, misplacing, effects, fencer, ctx)


def _fold(
    call: Call,
    selector: Tensor,
    misplacing: Container[Graph],
    effects: Effects,
    fencer: Fencer,
    ctx: Context,
) -> None:
    node = call.node
    index = _chosen_branch(call, selector)
    if index is None:
        return ctx.skip(node, "TensorFlow rejects its selector")
    branch = call.functions[index]
    if error := first_error(node):
        return ctx.skip(node, error)
    if "_gradient_op_type" in node.attrs:
        return ctx.skip(node, "it has a custom gradient")
    if loose_effects(branch, effects):
        return ctx.skip(node, "its branch has an effect that nothing waits for, which a call drops")
    if branch in misplacing and not node.attrs.get(LOWERED):
        return ctx.skip(node, "it overrides the device of an XLA call that takes a variable")
    is_stateless = node.op.startswith("Stateless") and not branch.is_stateful
    attrs = {"f": function_refs(call)[index], "Tout": node.attrs["Tout"], **_carried_attrs(node)}
    op = "PartitionedCall" if is_stateless else "StatefulPartitionedCall"
    is_lowered = node.attrs.get(LOWERED)
    folded = node.graph.add(op, call.operands, attrs=attrs)
    node.graph.replace(node, folded)
    if not is_lowered:
        fencer.fence(folded)
    return None


def _chosen_branch(call: Call, selector: Tensor) -> int | None:
    if call.kind is CallKind.CASE:
        if selector.shape or selector.dtype is not DType.INT32:
            return None
        index, count = int(selector.numpy()), len(call.functions)
        return index if 0 <= index < count else count - 1
    if selector.shape:
        return 0 if selector.size else 1
    return (0 if selector.numpy().item() else 1) if selector.dtype in _TESTABLE else None


def _carried_attrs(node: Node) -> dict[str, object]:
    stored = node.attrs.stored()
    attrs = {k: v for k, v in stored.items() if k.startswith("_") and k not in _NOT_FOR_CALLS}
    attrs = {name: value for name, value in attrs.items() if value is not None}
    if isinstance(read_only := attrs.get(READ_ONLY_INPUTS), list):  # These counted the selector.
        attrs[READ_ONLY_INPUTS] = [index - 1 for index in read_only if index]
    if stored.get("output_shapes"):
        attrs.setdefault("_output_shapes", stored["output_shapes"])
    return attrs
