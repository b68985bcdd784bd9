"""What a pass tells the runner."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from graphrewrite.errors import EditError, PassError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.report import Skip


class Context:
    """Collects a pass's reasons, warnings and counts. The runner notices changes by itself."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._skips: dict[Skip, None] = {}
        self._warnings: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._place: Graph | Node | None = None  # Where the pass is, should it fail.

    @property
    def model(self) -> Model:
        return self._model

    def skip(self, node: Node | Graph, reason: str) -> None:
        """Says why a candidate, a node or a whole function, is left as it is."""
        function, name = names_of(node)
        self._skips[Skip(function=function, node=name, reason=reason)] = None

    def warn(self, message: str) -> None:
        """Tells the user of a consequence that they may not expect."""
        self._warnings[message] = None

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to a figure in the report."""
        self._counts[name] += amount

    @contextlib.contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Turns a refusal inside the block into a skip of `node`, and drops the nodes it added.

        A refusal that comes after the block has changed existing nodes fails the pass, since the
        rewrite is then half done. So build first, and edit last.
        """
        outer, self._place = self._place, node
        with recording(self._model) as changes:
            try:
                yield
            except EditError as refusal:
                if changes.changed or changes.removed or changes.other:
                    raise PassError(
                        f"an edit was refused after others were made: {refusal}"
                    ) from None
                _remove_added(changes)
                self.skip(node, str(refusal))
        self._place = outer


def _remove_added(changes: Changes[Node]) -> None:
    by_graph: dict[Graph, list[Node]] = {}
    for node in changes.added:
        by_graph.setdefault(node.graph, []).append(node)
    for graph, nodes in by_graph.items():
        graph.remove(*nodes)


def names_of(place: Graph | Node | None) -> tuple[str, str]:
    """The names of the function and the node."""
    if isinstance(place, Node):
        return place.graph.name, place.name
    return (place.name if place else ""), ""
