"""Names for tensors anywhere in a model.

A tensor inside calls has the name that inlining gives it, `<call>/<node>:<index>`, nested as the
calls are. One inside a branch or a loop has the part as well, as in `<while>/body/<node>:0`.
"""

from __future__ import annotations

import difflib
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.names import split_tensor_name

MAX_VISITS = 100
"""How many call paths into one function are listed. Shared calls can make 2**n of them."""

_MAX_CANDIDATES = 5
_PARTS = {CallKind.IF: ("then", "else"), CallKind.WHILE: ("cond", "body")}


@dataclass(frozen=True)
class Hop:
    """A step from a node into a function that it runs."""

    node: Node
    function: Function
    part: str = ""
    """Which of the node's functions this is; empty for a plain call."""

    @property
    def name(self) -> str:
        return f"{self.node.name}/{self.part}" if self.part else self.node.name


@dataclass(frozen=True)
class Address:
    """A tensor, with the call path to it from the top graph."""

    path: tuple[Hop, ...]
    value: Value

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return "/".join([*(hop.name for hop in self.path), self.value.name])

    @property
    def top_node(self) -> Node:
        """The node of the top graph that computes the tensor."""
        return self.path[0].node if self.path else self.value.node

    def why_not_an_output(self) -> str | None:
        """Why the tensor does not have exactly one value in each run, if it does not."""
        for depth, hop in enumerate(self.path):
            if hop.part:
                return _why_not_from(hop, self.path[:depth])
        passed = [value for hop in self.path for value in hop.node.outputs[:1]]
        for value in (*passed, self.value):
            regions = V1Regions(value.node.graph)
            if loop := regions.loop_around(value):
                return (
                    f"it is inside the loop '{loop}', where it has a value for each iteration. "
                    "Take one of the loop's Exit nodes"
                )
            if regions.is_conditional(value):
                return (
                    "it is inside a branch, and has no value when the other one is taken. "
                    "Take the Merge that ends the conditional"
                )
        return None


class Addresses:
    """The tensors that the top graph may compute, as they were when this was made.

    A recursive function is entered once. Where `within` is given, only those nodes of the top
    graph count, with what they call. `top` is a function that is to stand for the top graph.
    """

    def __init__(self, model: Model, *, top: Function | None = None) -> None:
        self._top = top or model.graph
        self._down = _hops_without_cycles(self._top)
        self._up: dict[Graph, list[Hop]] = {graph: [] for graph in self._down}
        for hop in itertools.chain.from_iterable(self._down.values()):
            self._up[hop.function].append(hop)

    def __iter__(self) -> Iterator[Address]:
        """Every address, each graph before those it calls, up to `MAX_VISITS` for one tensor."""
        for path, graph in self._places(MAX_VISITS):
            yield from (Address(path, value) for node in graph for value in node.outputs)

    def resolve(self, name: str, within: Container[Node] | None = None) -> Address:
        """The one tensor that `name` means, or a UsageError with the nearest candidates."""
        address = self.find(name, within)
        if address is None:
            raise UsageError(f"There is no tensor '{name}'.{self._advice(name, within)}")
        return address

    def find(self, name: str, within: Container[Node] | None = None) -> Address | None:
        """As `resolve`, but None where nothing matches.

        `name` is a whole address, or else the end of one from a slash on. Without an index it
        means the first output.
        """
        if whole := self.find_whole(name):
            return whole if within is None or whole.top_node in within else None
        stem, index = split_tensor_name(name)
        endings = self._endings(stem, within, lambda node: _has(node, index))
        found = [_address(*p, index) for p in itertools.islice(endings, _MAX_CANDIDATES + 1)]
        if len(found) > 1:
            listed = "".join(f"\n  {address}" for address in found[:_MAX_CANDIDATES])
            more = "\n  and more" if len(found) > _MAX_CANDIDATES else ""
            raise UsageError(f"'{name}' is ambiguous. Give more of one of these:{listed}{more}")
        return found[0] if found else None

    def find_whole(self, name: str) -> Address | None:
        """The tensor whose whole address is `name`."""
        stem, index = split_tensor_name(name)
        places = (place for place in self._whole(stem) if _has(place[1], index))
        return next((_address(*place, index) for place in places), None)

    def _places(self, max_visits: int) -> Iterator[tuple[tuple[Hop, ...], Graph]]:
        visits: Counter[Graph] = Counter()
        pending: list[tuple[tuple[Hop, ...], Graph]] = [((), self._top)]
        while pending:
            path, graph = pending.pop()
            visits[graph] += 1
            if visits[graph] <= max_visits:
                yield path, graph
                pending += [((*path, hop), hop.function) for hop in reversed(self._down[graph])]

    def _whole(self, stem: str) -> Iterator[tuple[tuple[Hop, ...], Node]]:
        """Outer nodes first: when two names clash, inlining lets the outer node keep its own."""
        pending: list[tuple[tuple[Hop, ...], Graph, str]] = [((), self._top, stem)]
        seen = set()
        for path, graph, rest in pending:
            if rest in graph and graph[rest] in graph:
                yield path, graph[rest]
            for hop in self._down[graph]:
                inner = rest.removeprefix(f"{hop.name}/")
                if inner != rest and (hop.function, inner) not in seen:
                    seen.add((hop.function, inner))
                    pending.append(((*path, hop), hop.function, inner))

    def _endings(
        self, stem: str, within: Container[Node] | None, accepts: Callable[[Node], bool]
    ) -> Iterator[tuple[tuple[Hop, ...], Node]]:
        """Walks outwards from each node whose name fits, so that sharing costs nothing."""
        reached = self._reached(within)
        for graph in reached:
            for node in graph:
                wanted = _unmatched(stem, node.name)
                if wanted is None or not accepts(node):
                    continue
                pending: list[tuple[tuple[Hop, ...], Graph, str | None]] = [((), graph, wanted)]
                while pending:
                    path, place, wanted = pending.pop()
                    if wanted is None:
                        continue
                    if place is self._top and not wanted and _is_within(path, node, within):
                        yield path, node
                    pending += [
                        ((hop, *path), hop.node.graph, _unmatched(wanted, hop.name))
                        for hop in reversed(self._up[place])
                        if hop.node.graph in reached
                    ]

    def _reached(self, within: Container[Node] | None) -> dict[Graph, None]:
        reached: dict[Graph, None] = {self._top: None}
        hops = [hop for hop in self._down[self._top] if within is None or hop.node in within]
        for hop in hops:
            if hop.function not in reached:
                reached[hop.function] = None
                hops += self._down[hop.function]
        return reached

    def _advice(self, name: str, within: Container[Node] | None) -> str:
        stem, _ = split_tensor_name(name)
        for _, node in itertools.islice(self._endings(stem, within, lambda node: True), 1):
            return f" The node '{node.name}' has {len(node.outputs)} output(s)."
        names = (
            "/".join([*(hop.name for hop in path), node.name])
            for path, graph in self._places(1 if within is None else MAX_VISITS)
            for node in graph
            if _is_within(path, node, within) and node.outputs
        )
        nearest = _nearest(stem, names)
        return " The nearest are:" + "".join(f"\n  {n}" for n in nearest) if nearest else ""


def _hops_without_cycles(top: Graph) -> dict[Graph, list[Hop]]:
    """The hops out of each graph that the top one reaches, less those that close a recursion."""
    calls = CallGraph.of(top.model)
    found: dict[Graph, list[Hop]] = {top: []}
    open_graphs = {top: _hops_in(top, calls)}
    while open_graphs:
        graph = next(reversed(open_graphs))
        hop = next(open_graphs[graph], None)
        if hop is None:
            del open_graphs[graph]
        elif hop.function not in open_graphs:
            found[graph].append(hop)
            if hop.function not in found:
                found[hop.function] = []
                open_graphs[hop.function] = _hops_in(hop.function, calls)
    return found


def _hops_in(graph: Graph, calls: CallGraph) -> Iterator[Hop]:
    callees: dict[Node, list[Function]] = {}
    for node, function in calls.calls_in(graph):
        callees.setdefault(node, []).append(function)
    for node in (node for node in graph if node in callees):
        call = Call.of(node)
        if call is None:
            yield from (Hop(node, function, function.name) for function in callees[node])
        elif call.kind is CallKind.CASE:
            yield from (Hop(node, f, f"branch_{i}") for i, f in enumerate(call.functions))
        else:
            parts = _PARTS.get(call.kind, ("",))
            yield from (Hop(node, *pair) for pair in zip(call.functions, parts, strict=True))


def _unmatched(wanted: str, name: str) -> str | None:
    """The part of an address that the callers must match, if `name` matches its end."""
    if not wanted or name == wanted or name.endswith(f"/{wanted}"):
        return ""
    return (wanted.removesuffix(f"/{name}") or None) if wanted.endswith(f"/{name}") else None


def _address(path: tuple[Hop, ...], node: Node, index: int | None) -> Address:
    return Address(path, node.graph.value(f"{node.name}:{index or 0}"))


def _has(node: Node, index: int | None) -> bool:
    """Whether there is such an output. An unknown op may have any."""
    try:
        _address((), node, index)
    except UsageError:
        return False
    return True


def _is_within(path: tuple[Hop, ...], node: Node, within: Container[Node] | None) -> bool:
    return within is None or (path[0].node if path else node) in within


def _nearest(stem: str, names: Iterable[str]) -> list[str]:
    """Compares like with like: as many pieces from the end of each name as `stem` has."""
    pieces, lowered = stem.count("/") + 1, stem.lower()
    by_ending: dict[str, str] = {}
    containing = []
    for name in names:
        by_ending.setdefault("/".join(name.split("/")[-pieces:]).lower(), name)
        if lowered in name.lower():
            containing.append(name)
    close = [by_ending[ending] for ending in difflib.get_close_matches(lowered, by_ending, n=3)]
    return list(dict.fromkeys([*close, *reversed(containing)]))[:_MAX_CANDIDATES]


def _why_not_from(hop: Hop, outside: tuple[Hop, ...]) -> str:
    name = "/".join([*(outer.name for outer in outside), hop.node.name])
    call = Call.of(hop.node)
    if call is None:
        problem = f"a function that the {hop.node.op} '{name}' may run any number of times"
    elif call.kind is CallKind.WHILE:
        problem = f"the loop '{name}', where it has a value for each iteration"
    else:
        problem = f"a branch of '{name}', and has no value when another one is taken"
    return f"it is inside {problem}. Take an output of that node"
