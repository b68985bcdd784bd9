from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, ancestors
from graphrewrite.analysis.state import identity_of
from graphrewrite.ir.object_graph.objects import object_graph_of
from graphrewrite.ir.saved_model.init_op import init_ops
from graphrewrite.ir.saved_model.resources import resource_id, restore_steps


@dataclass(frozen=True, kw_only=True)
class InlineInitializedVariables(ModelPass):
    """Reads what the init op computes from constants in place of the variable that holds it.

    That is how `compress_weights` expands a weight. Converters run no init op.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        handles = [node for graph in model.graphs for node in graph.find("VarHandleOp")]
        if not handles or object_graph_of(model):
            return
        counts = Counter(map(identity_of, handles))
        loading, restored = ancestors(init_ops(model)), restore_steps(model)
        for handle in (node for node in handles if node in loading):
            reads = [node for node in handle.consumers if node.op == "ReadVariableOp"]
            writes = [node for node in handle.consumers if node.op != "ReadVariableOp"]
            is_shared = counts[identity_of(handle)] > 1 or resource_id(handle) in restored
            if is_shared or [node.op for node in writes] != ["AssignVariableOp"]:
                continue
            (write,) = writes
            value = write.inputs[1]
            is_constant = all(n.is_pure and not n.can_be_fed for n in ancestors([value.node]))
            is_hidden = not (handle.can_be_fed or any(node.can_be_fed for node in reads))
            is_certain = write in loading and not write.control_inputs and not handle.control_inputs
            if is_constant and is_hidden and is_certain and not handle.is_pinned:
                for read in reads:
                    read.become("Identity", [value])
                    read.colocated_with = ()
                write.become("NoOp", [])
                ctx.count("variables")
