"""Rules that compute several nodes as one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.pipeline.base import Guarantee, check_rule_options
from graphrewrite.pipeline.context import Context

Key: TypeAlias = Callable[[Node, Context], Hashable | None]
Merge: TypeAlias = Callable[[Sequence[Node], Context], Sequence[Value]]


@dataclass(frozen=True, repr=False)
class SiblingRule:
    """A function that computes several nodes as one, and the key that finds them."""

    function: Merge
    key: Key
    ops: frozenset[str]
    guarantee: Guarantee

    @property
    def name(self) -> str:
        """The name of the function."""
        return getattr(self.function, "__name__", repr(self.function))

    def __repr__(self) -> str:
        return self.name

    def _sweep(self, graph: Graph, ctx: Context) -> Iterator[str]:
        """Merges each group, and yields the rule's name for each."""
        by_key: dict[Hashable, list[Node]] = {}
        for node in graph.find(*self.ops):
            with ctx.attempt(node):
                if not node.can_be_fed and (key := self.key(node, ctx)) is not None:
                    by_key.setdefault((key, node.device), []).append(node)
        alike = {node: nodes for nodes in by_key.values() if len(nodes) > 1 for node in nodes}
        apart = dict(alike)
        for together in ctx.siblings(alike):
            for first in dict.fromkeys(alike[node][0] for node in together):
                group = [node for node in together if alike[node][0] is first]
                if len(group) > 1:
                    for node in group:
                        del apart[node]
                    with recording(graph.model) as changes, ctx.attempt(group[0]):
                        graph.forward(dict(zip(group, self.function(group, ctx), strict=True)))
                    yield from [self.name] if changes else []
        for node in apart:
            ctx.skip(node, "it does not always run with the nodes that are like it, or needs one")


def siblings(*ops: str, key: Key, guarantee: Guarantee = "exact") -> Callable[[Merge], SiblingRule]:
    """Makes a function a rule that computes several nodes of some ops as one.

    `key(node, ctx)` is equal for nodes that can be merged, and None for one that is no candidate.
    The function gets two or more nodes with equal keys and devices, which always run together and
    do not depend on each other. It returns a value for each, and the nodes become their Identities.
    """
    check_rule_options(ops, guarantee)
    return lambda merge: SiblingRule(merge, key, frozenset(ops), guarantee)
