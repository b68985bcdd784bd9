from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass

from graphrewrite import Call, Context, Function, Graph, Model, ModelPass
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.library import remove_orphaned_functions
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS
from graphrewrite.transforms.inline_call import Inliner, protection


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
    Inside a function, so does a call by op name that is placed on an accelerator.

    Options:
        protected: Inline the protected calls too. Their marks go with them.
        max_growth_nodes: If inlining would add more nodes, only functions used once are inlined.
    """

    protected: bool = False
    max_growth_nodes: int = 500_000

    def run(self, model: Model, ctx: Context) -> None:
        # Inlining can remove an obstacle elsewhere: a call by op name that overrode devices,
        # or a call that nothing waits for, which kept its function from being inlined.
        while model.functions:
            with recording(model) as changes:
                self._inline_everywhere(model, ctx)
                remove_orphaned_functions(model)
            if not changes:
                break

    def _inline_everywhere(self, model: Model, ctx: Context) -> None:
        calls, inliner = CallGraph.of(model), Inliner(model)
        finite = dict.fromkeys(calls.callees_first())
        callers_first = [*(g for g in model.graphs if g not in finite), *reversed(finite)]
        too_costly: set[Function] = set()
        if self._growth(calls, callers_first) > self.max_growth_nodes:
            too_costly = {f for f in model.functions.values() if len(f.callers) > 1 or _is_held(f)}
        called = {function for graph in model.graphs for _, function in calls.calls_in(graph)}

        # Callers go first, so that no work is spent on a function that is about to go.
        going: set[Graph] = set()
        for graph in callers_first:
            if isinstance(graph, Function) and graph in called and _is_orphan(graph, going):
                going.add(graph)
            else:
                self._inline_all(graph, inliner, too_costly, ctx)

    def _growth(self, calls: CallGraph, callers_first: list[Graph]) -> int:
        """The nodes that inlining every call would add. They can double at each level of calls."""
        recursive = calls.recursive()
        copies: Counter[Graph] = Counter()
        stays = {g for g in callers_first if not isinstance(g, Function) or _is_held(g)}
        for graph in callers_first:
            if graph in stays or not copies[graph]:
                copies[graph] += 1
            for node, callee in calls.calls_in(graph):
                if callee not in recursive and self._is_wanted(plain_call(node)):
                    copies[callee] += copies[graph]
                else:
                    stays.add(callee)
        return sum(graph.node_count * (count - 1) for graph, count in copies.items())

    def _is_wanted(self, call: Call | None) -> bool:
        return call is not None and (self.protected or not protection(call))

    def _inline_all(
        self, graph: Graph, inliner: Inliner, too_costly: set[Function], ctx: Context
    ) -> None:
        pending = deque(filter(None, map(plain_call, graph.nodes)))
        while pending:
            call = pending.popleft()
            if not self.protected and (reason := protection(call)):
                ctx.skip(call.node, reason)
            elif call.functions[0] in too_costly:
                limit = f"max_growth_nodes={self.max_growth_nodes}"
                ctx.skip(call.node, f"the model would grow by more than {limit}")
            else:
                with ctx.attempt(call.node):
                    copies = inliner.inline(call).values()
                    pending += filter(None, (plain_call(n) for n in copies if not n.is_removed))
                    ctx.count("calls inlined")


def _is_held(function: Function) -> bool:
    return bool(function.named_by) or API_IMPLEMENTS in function.attrs


def _is_orphan(function: Function, going: set[Graph]) -> bool:
    return not _is_held(function) and all(caller.graph in going for caller in function.callers)
