"""Local rewrites, and the driver that applies them until nothing changes."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, get_args

from graphrewrite.errors import PassError, UsageError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.query.node_facts import is_known_op
from graphrewrite.pipeline.base import GraphPass, Guarantee, check_rule_options
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.siblings import SiblingRule

RuleFunction = Callable[[Node, Context], None]

_REWRITES_PER_NODE = 20
_MIN_BUDGET = 1000
_RECENT_REWRITES = 100
_PATTERN_REACH = 2  # Nodes this near to an edit are tried again at once, others in the next sweep.


@dataclass(frozen=True)
class Rule:
    """A function that looks at one node, and edits the graph if it finds its pattern there."""

    function: RuleFunction
    ops: frozenset[str]
    guarantee: Guarantee = "exact"

    @property
    def name(self) -> str:
        """The name of the function."""
        return getattr(self.function, "__name__", repr(self.function))

    def __call__(self, node: Node, ctx: Context) -> None:
        self.function(node, ctx)

    def __repr__(self) -> str:
        return self.name


AnyRule: TypeAlias = Rule | SiblingRule


def rule(*ops: str, guarantee: Guarantee = "exact") -> Callable[[RuleFunction], Rule]:
    """Makes a function a rule for the nodes of some ops; without any, for all nodes.

    `guarantee` says what the rewrite keeps, as for a pass.
    """
    check_rule_options(ops, guarantee)
    return lambda function: Rule(function, frozenset(ops), guarantee)


@dataclass(frozen=True)
class Rules(GraphPass):
    """Applies rules until none changes anything. A refused edit is reported as a skip.

    Its guarantee is the weakest of its rules'.
    """

    rules: Sequence[AnyRule]

    def __post_init__(self) -> None:
        for given in self.rules:
            if not isinstance(given, AnyRule):
                raise UsageError(f"{given!r} is not a rule. Decorate it with @rule(...).")
        guarantees = [self.guarantee, *(rule.guarantee for rule in self.rules)]
        object.__setattr__(self, "guarantee", max(guarantees, key=get_args(Guarantee).index))

    def run(self, graph: Graph, ctx: Context) -> None:
        """Applies the rules to one graph. A pass with options can call this from its own `run`."""
        if graph is graph.model.graph:
            self._warn_of_unknown_ops(ctx)
        budget = max(_MIN_BUDGET, _REWRITES_PER_NODE * graph.node_count)
        recent: deque[str] = deque(maxlen=_RECENT_REWRITES)
        skip_count, has_changed = len(ctx._skips), True
        while has_changed:
            # Only the last sweep's reasons describe the result.
            while len(ctx._skips) > skip_count:
                ctx._skips.popitem()
            has_changed = False
            for name in self._sweep(graph, ctx):
                has_changed = True
                recent.append(name)
                if (budget := budget - 1) < 0:
                    firing = ", ".join(name for name, _ in Counter(recent).most_common())
                    raise PassError(f"the rules do not settle; these still fire: {firing}")

    def _sweep(self, graph: Graph, ctx: Context) -> Iterator[str]:
        """Tries every candidate, and yields the name of each rule that fires."""
        local = [rule for rule in self.rules if isinstance(rule, Rule)]
        for_all_ops = any(not rule.ops for rule in local)
        ops = [op for rule in local for op in rule.ops]
        worklist = OrderedDict.fromkeys(graph.nodes if for_all_ops else graph.find(*ops))
        while worklist:
            node, _ = worklist.popitem(last=False)
            for rule in local:
                if node.is_removed or (rule.ops and node.op not in rule.ops):
                    continue
                with recording(graph.model) as changes, ctx.attempt(node):
                    rule(node, ctx)
                if changes:
                    worklist.update({n: None for n in (node, *_neighbours(changes)) if n in graph})
                    yield rule.name
                    break
        for merging in self.rules:
            if isinstance(merging, SiblingRule):
                yield from merging._sweep(graph, ctx)

    def _warn_of_unknown_ops(self, ctx: Context) -> None:
        for rule in self.rules:
            for op in sorted(rule.ops):
                if not is_known_op(ctx.model, op):
                    ctx.warn(f"The rule {rule.name} is for '{op}', and there is no such op.")


def _neighbours(changes: Changes[Node]) -> Iterable[Node]:
    edited = dict.fromkeys((*changes.added, *changes.changed))
    rim = edited
    for _ in range(_PATTERN_REACH):
        rim = {c: None for node in rim for c in node.consumers if c not in edited}
        edited |= rim
    for node in changes.released:
        edited[node] = None
        if node.use_count == 1:  # Its last reader may have been waiting to be the only one.
            edited.update(dict.fromkeys(node.consumers))
    return edited
