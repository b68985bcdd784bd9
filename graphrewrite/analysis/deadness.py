"""What never runs, because a TF1 Switch has a constant predicate."""

from __future__ import annotations

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.traversal import sort_nodes
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor


class Deadness:
    """Follows the executor's rule: a Merge is dead when all its inputs are, others when one is."""

    def __init__(self, graph: Graph) -> None:
        self.live_port: dict[Node, int] = {}
        """The Switches that always go one way."""
        self.dead: dict[Node, None] = {}
        """The nodes that never run, producers first."""
        self._constants: dict[Value, Tensor] = {}  # What a value is, whenever it is live.
        for node in sort_nodes(graph)[0]:
            if not node.can_be_fed:
                self._visit(node)

    def is_dead(self, value: Value) -> bool:
        return value.node in self.dead or self.live_port.get(value.node, value.index) != value.index

    def half_dead_loop(self) -> Node | None:
        """A dead part of a loop that does run. TensorFlow builds no such loop."""
        in_dead_loop: set[Node] = set()
        for node in self.dead:
            if node.op in ops.ENTERS or not in_dead_loop.isdisjoint(producers(node)):
                in_dead_loop.add(node)
            elif node.op in ops.EXITS or node.op in ops.NEXT_ITERATIONS:
                return node
            if node.op in ops.ENTERS | ops.NEXT_ITERATIONS:
                if any(c.op in ops.MERGES and c not in self.dead for c in node.consumers):
                    return node
            elif node.op in ops.MERGES and not all(map(self.is_dead, node.inputs)):
                return node
        return None

    def _visit(self, node: Node) -> None:
        op, inputs = node.op, node.inputs
        if op in ops.MERGES:
            self._visit_merge(node)
        elif op == "ControlTrigger":
            return
        elif any(map(self.is_dead, inputs)) or any(c in self.dead for c in node.control_inputs):
            self.dead[node] = None
        elif op == "Const" and node.outputs and (tensor := node.outputs[0].constant):
            self._constants[node.outputs[0]] = tensor
        elif op in ops.SWITCHES and len(inputs) == 2:
            if (port := self._chosen_port(node)) is not None:
                self.live_port[node] = port
            self._forward(inputs[0], *node.outputs)
        elif op in ops.ENTERS | ops.IDENTITIES and inputs:
            self._forward(inputs[0], *node.outputs)

    def _visit_merge(self, merge: Node) -> None:
        entries = [value for value in merge.inputs if value.node.op not in ops.NEXT_ITERATIONS]
        if entries and all(map(self.is_dead, entries)):
            self.dead[merge] = None
        elif len(live := [value for value in merge.inputs if not self.is_dead(value)]) == 1:
            self._forward(live[0], *merge.outputs[:1])
            for index in merge.outputs[1:]:
                self._constants[index] = Tensor(merge.inputs.index(live[0]))

    def _forward(self, source: Value, *outputs: Value) -> None:
        if source in self._constants:
            self._constants.update(dict.fromkeys(outputs, self._constants[source]))

    def _chosen_port(self, switch: Node) -> int | None:
        selector = self._constants.get(switch.inputs[1])
        wanted = DType.INT32 if switch.op == "_SwitchN" else DType.BOOL
        if selector is None or selector.shape or selector.dtype is not wanted:
            return None
        try:
            port, count = int(selector.numpy()), len(switch.outputs)
        except EditError:
            return None
        return port if 0 <= port < count else count - 1
