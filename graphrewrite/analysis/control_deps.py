"""What a control edge from a node orders."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from graphrewrite import ops
from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.state import only_names_state
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.value import Value
from graphrewrite.ops import ARGUMENT

# These may forward a resource handle without using it.
_INERT = ops.PLACEHOLDERS | {ARGUMENT, "Identity", "IdentityN"}


class Dependency(enum.IntEnum):
    NOTHING = 0
    """The node and all before it only compute, so an edge from it orders nothing."""
    EFFECT = 1
    """The node, or one before it, reads or changes state."""
    CONTROL_FLOW = 2
    """The node may be dead, or inside a TF1 loop."""


class ControlDeps:
    """Remembers its answers, which stay conservative while edits only remove dependencies."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._known: dict[Node, Dependency] = {}

    def on(self, node: Node) -> Dependency:
        known = self._known
        pending = [(node, False)]
        while pending:
            current, producers_are_known = pending.pop()
            if producers_are_known:
                before = (known[producer] for producer in producers(current))
                known[current] = max([self._own(current), *before])
            elif current not in known:
                known[current] = Dependency.CONTROL_FLOW  # Also the verdict on any cycle.
                if current.op not in ops.V1_CONTROL_FLOW:
                    pending.append((current, True))
                    pending += [(producer, False) for producer in producers(current)]
        return known[node]

    def among(self, values: Iterable[Value]) -> list[Value]:
        """Those of `values` that have an effect or TF1 control flow among their ancestors."""
        return [value for value in values if self.on(value.node)]

    def _own(self, node: Node) -> Dependency:
        if only_names_state(node):  # Any op that is given a TF1 reference may read through it.
            return (
                Dependency.EFFECT
                if any(value.is_ref for value in node.outputs)
                else Dependency.NOTHING
            )
        is_inert = node.op in _INERT and not any(value.is_ref for value in node.inputs)
        return (
            Dependency.NOTHING
            if is_inert or self._effects.is_free_of_effects(node)
            else Dependency.EFFECT
        )
