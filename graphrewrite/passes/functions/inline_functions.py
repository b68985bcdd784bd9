from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from graphrewrite.analysis.calls import CallGraph
from graphrewrite.ir.calls import Call
from graphrewrite.ir.changes import recording
from graphrewrite.ir.function import Function
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.library import INTERFACE, remove_orphaned_functions
from graphrewrite.ir.model import Model
from graphrewrite.passes.functions.inliner import Inliner, plain_call, protection
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.passes import ModelPass


@dataclass(frozen=True, kw_only=True)
class InlineFunctions(ModelPass):
    """Replaces calls with the bodies of their functions.

    It inlines calls by op name and partitioned calls, at any depth, in the top graph and in every
    function that stays. A copied node is named `<call>/<node>`. Effects keep their order: the body
    waits for what the call waited for, and the call's readers wait for the body's control outputs.
    Nodes inherit the call's device as they did at run time. Functions left unused are removed.

    Calls that XLA compiles, and functions marked `_noinline`, `_implements` or `api_implements`,
    are protected. A call always stays if it is recursive or generic, has a custom gradient or an
    effect that nothing waits for, or would bring into the top graph a device that a host may lack.

    Options:
        protected: Inline the protected calls too. Their marks go with them.
        max_nodes: Keep the calls of a function that would unfold into more nodes than this.
    """

    protected: bool = False
    max_nodes: int = 200_000

    def run(self, model: Model, ctx: Context) -> None:
        # Inlining can lift an obstacle elsewhere: a call by op name that overrode devices below it,
        # or a loose call that kept its function from being inlined.
        while model.functions:
            with recording(model) as changes:
                self._inline_everywhere(model, ctx)
                remove_orphaned_functions(model)
            if not changes:
                break

    def _inline_everywhere(self, model: Model, ctx: Context) -> None:
        calls, inliner = CallGraph(model), Inliner(model)
        ordered = calls.callees_first()
        sizes: dict[Graph, int] = {}
        for graph in ordered:
            inner = (f for node, f in calls.calls_in(graph) if self._is_wanted(plain_call(node)))
            sizes[graph] = graph.node_count + sum(sizes[function] for function in inner)
        called = {function for graph in model.graphs for _, function in calls.calls_in(graph)}

        # Callers go first, so that no work is spent on a function that is about to go.
        going: set[Graph] = set()
        for graph in (*(g for g in model.graphs if g not in sizes), *reversed(ordered)):
            if isinstance(graph, Function) and graph in called and _is_orphan(graph, going):
                going.add(graph)
            else:
                self._inline_all(graph, inliner, sizes, ctx)

    def _is_wanted(self, call: Call | None) -> bool:
        return call is not None and (self.protected or not protection(call))

    def _inline_all(
        self, graph: Graph, inliner: Inliner, sizes: dict[Graph, int], ctx: Context
    ) -> None:
        pending = deque(filter(None, map(plain_call, graph.nodes)))
        while pending:
            call = pending.popleft()
            if not self.protected and (reason := protection(call)):
                ctx.skip(call.node, reason)
            elif sizes.get(call.functions[0], 0) > self.max_nodes:
                ctx.skip(call.node, f"it would unfold into more than {self.max_nodes} nodes")
            else:
                with ctx.attempt(call.node):
                    copies = inliner.inline(call).values()
                    pending += filter(None, (plain_call(n) for n in copies if not n.is_removed))
                    ctx.count("calls inlined")


def _is_orphan(function: Function, going: set[Graph]) -> bool:
    is_held = function.named_by or INTERFACE in function.attrs
    return not is_held and all(caller.graph in going for caller in function.callers)
