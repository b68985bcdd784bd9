"""Fed tensors in the middle of a graph, which Grappler ignores when it drops control edges."""

from __future__ import annotations

from graphrewrite.analysis.effects import Effects, accesses_state, may_write
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.model import Model


def update_behind_a_feed(model: Model) -> Node | None:
    """An update that leads both to a fed tensor and, past it, to a control edge.

    Grappler drops that edge if the path through the tensor implies it. A feed then cuts the path.
    """
    fed = {node: None for node in model.graph if node.inputs and node.can_be_fed}
    if not fed:
        return None
    effects = Effects.of(model)
    behind = ancestors(producer for node in fed for producer in producers(node))
    waiters = (node for node in model.graph if node not in behind and node not in fed)
    awaited = ancestors(
        (control for node in waiters for control in node.control_inputs),
        lambda node: () if node in fed else producers(node),
    )
    updates = (node for node in behind if node in awaited and accesses_state(node))
    return next((node for node in updates if may_write(node, effects)), None)
