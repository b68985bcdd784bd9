"""Keeps Grappler from rewrites that it gets wrong, once a pass has set them up.

TensorFlow 2.22 needs all of them. Each puts a node that Grappler must keep into the pattern.
"""

from __future__ import annotations

from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.workarounds.broadcast_addends import hide_broadcast_addends
from graphrewrite.pipeline.workarounds.broadcast_products import separate_broadcast_products
from graphrewrite.pipeline.workarounds.depthwise_convs import separate_depthwise_convs
from graphrewrite.pipeline.workarounds.gelus import separate_inexact_gelus
from graphrewrite.pipeline.workarounds.norms import separate_norms
from graphrewrite.pipeline.workarounds.padded_convs import separate_padded_convs
from graphrewrite.pipeline.workarounds.repeated_terms import hide_repeated_terms
from graphrewrite.pipeline.workarounds.unread_operands import guard_unread_operands


def prevent_wrong_rewrites(changes: Changes[Node], ctx: Context) -> None:
    for graph in dict.fromkeys(node.graph for node in (*changes.added, *changes.changed)):
        separate_broadcast_products(graph, ctx)
        separate_norms(graph, ctx)
        separate_inexact_gelus(graph)
        hide_broadcast_addends(graph, ctx)
        separate_depthwise_convs(graph)
        separate_padded_convs(graph)


def guard_control_flow(graph: Graph, ctx: Context) -> None:
    """For any graph of an edited model, since an edit elsewhere can expose it."""
    hide_repeated_terms(graph)
    guard_unread_operands(graph, ctx)
