"""What a target objects to, and where in the model that is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.display import first_lines
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import Severity

_PATHS_SHOWN = 3
_PARTS = {CallKind.IF: ("then", "else"), CallKind.WHILE: ("cond", "body")}


@dataclass(frozen=True, kw_only=True)
class Obstacle:
    """One thing that stops a model on a target, or with the severity `warning` may."""

    severity: Severity = "error"
    message: str
    op: str = ""
    function: str = ""
    node: str = ""
    path: str = ""
    """The node's name behind those of the calls that lead to it."""
    fix: str = ""
    """A pipeline that removes the obstacle."""


def obstacle_lines(obstacles: Iterable[Obstacle]) -> Iterator[str]:
    """Each kind of obstacle once, with its first places and its fix."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for obstacle in obstacles:
        paths = groups.setdefault((obstacle.severity, obstacle.message, obstacle.fix), [])
        paths += [obstacle.path] if obstacle.path else []
    for (severity, message, fix), paths in sorted(groups.items()):
        yield f"{severity}: {message}"
        places = first_lines(
            [f"at {path}" for path in paths], _PATHS_SHOWN, "; `check --json` lists all"
        )
        yield from (f"  {place}" for place in places)
        if fix:
            yield f'  fix: --passes="{fix}"'


class CallPaths:
    """The nodes that some nodes of the top graph come to run, each with a shortest way to it."""

    def __init__(self, model: Model, roots: Iterable[Node], *, device_type: str) -> None:
        calls, self.nodes = CallGraph(model), list(roots)
        self._prefixes: dict[Graph, str] = {model.graph: ""}
        callees: dict[Node, list[Function]] = {}
        for graph in model.graphs:
            for node, function in calls.calls_in(graph):
                callees.setdefault(node, []).append(function)
        for node in self.nodes:  # Grows as functions are entered.
            for part, function in _entered(node, callees.get(node, []), device_type):
                if function not in self._prefixes:
                    self._prefixes[function] = f"{self.path(node)}/{part}"
                    self.nodes += function.nodes

    def path(self, node: Node) -> str:
        return self._prefixes[node.graph] + node.name

    def obstacle(
        self, node: Node, message: str, fix: str = "", severity: Severity = "error"
    ) -> Obstacle:
        return Obstacle(
            severity=severity,
            message=message,
            op=node.op,
            function=node.graph.name,
            node=node.name,
            path=self.path(node),
            fix=fix,
        )


def _entered(node: Node, named: list[Function], device_type: str) -> list[tuple[str, Function]]:
    """The functions that `node` runs on such a device, each with what it adds to a path."""
    call = Call.of(node) if named else None
    if call is None:
        return [(f"{function.name}/", function) for function in named]
    if call.kind is CallKind.CASE:
        branches = [(f"branch_{i}/", function) for i, function in enumerate(call.functions)]
        if (selector := call.selector.node).op != "DeviceIndex":
            return branches
        index = [*selector.attrs.get("device_names", ()), device_type].index(device_type)
        return [branches[min(index, len(branches) - 1)]]
    parts = [f"{part}/" for part in _PARTS.get(call.kind, ())] or [""]
    return list(zip(parts, call.functions, strict=True))
