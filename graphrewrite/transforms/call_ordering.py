"""Keeps the meaning of a call that TensorFlow may inline from now on.

A call that is compiled or `_noinline`, and an If or Case that is not lowered, runs as one step:
after all its inputs, and to its end before any output is read. An inlined body keeps only the order
that control edges ask for, loses the effects that none waits for, and ignores a fed output.
"""

from __future__ import annotations

from graphrewrite.analysis.control_deps import ControlDeps
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.edits import change_op
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import is_handle
from graphrewrite.ir.tf_workarounds import is_guard, may_be_inlined
from graphrewrite.ir.types.attr_names import NO_INLINE
from graphrewrite.transforms.control_edges import move_waiters


class Fencer:
    """Adds control edges around calls. Make one for a whole pass, since it caches analyses."""

    def __init__(self, effects: Effects) -> None:
        self._effects, self._deps = effects, ControlDeps(effects)

    def fence(self, node: Node) -> None:
        """Makes a plain call run as one step, unless an attribute already does."""
        call = plain_call(node)
        if call is None or not may_be_inlined(call):
            return
        if node.can_be_fed:  # No edge helps, and Grappler reads past a fed IdentityN too.
            function = node.graph.model.functions.copy(call.functions[0])
            function.attrs[NO_INLINE] = True
            call.retarget(0, function)
        else:
            self.add_edges(node)
            _detach_from_arguments(call.functions[0])

    def add_edges(self, node: Node) -> None:
        """Makes a node wait for its inputs, and its users for all that it does."""
        node.add_control_inputs(node.graph.control_edges_for(self._deps.among(node.inputs)))
        if node.outputs and node.use_count and not self._effects.is_free_of_effects(node):
            _hold_back_users(node)

    def fence_callers(self, function: Function) -> None:
        for node in function.callers:
            self.fence(node)


def _detach_from_arguments(function: Function) -> None:
    """Inlined, an argument stays on its producer's device, and may then clash with the call's."""
    for argument in (value.node for value in function.arguments if not is_handle(value)):
        for node in argument.colocated_nodes:
            node.colocated_with = [other for other in node.colocated_with if other is not argument]


def _hold_back_users(call: Node) -> None:
    """Makes all users wait for one node, which waits for the results and the control outputs."""
    graph, outputs = call.graph, call.outputs
    waiters = [
        waiter
        for node in call.control_consumers
        for waiter in (node.control_consumers if is_guard(node) else [node])
    ]
    op = "Identity" if len(outputs) == 1 else "IdentityN"
    is_gated = [(waiter.op, waiter.inputs) for waiter in waiters] == [(op, outputs)]
    if is_gated and all(n in waiters or waiters[0] in n.control_inputs for n in call.consumers):
        return
    uses = {output: output.uses for output in outputs if output.use_count}
    done = graph.add(op, outputs, name=f"{call.name}/done", control_inputs=[call])
    added = [done]
    for output, readers in uses.items():
        if op == "IdentityN":  # Grappler would let its readers skip it, and its other inputs.
            name = f"{call.name}/output_{output.index}"
            added.append(graph.add("Identity", [output], name=name, control_inputs=[done]))
        for reader, slot in readers:
            reader.set_input(slot, added[-1].outputs[0])
    move_waiters(call, [done])
    change_op.join_contexts(added, like=call)
