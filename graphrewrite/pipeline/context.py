"""What a pass can ask the runner, and tell it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from graphrewrite.analysis.cache import Analyses
from graphrewrite.errors import EditError, PassError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value, check_values
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.pipeline.report import Skip


class Context:
    """Answers questions about the model, and collects a pass's reasons, warnings and counts.

    The runner notices changes by itself.
    """

    def __init__(self, model: Model, analyses: Analyses | None = None) -> None:
        self._model = model
        self._analyses = analyses or Analyses(model)
        self._skips: dict[Skip, None] = {}
        self._skip_count = 0
        self._warnings: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._errors: dict[str, float] = {}
        self._place: Graph | Node | None = None  # Where the pass is, should it fail.

    @property
    def model(self) -> Model:
        """The model that the pass runs on."""
        return self._model

    def shape(self, value: Value, *, trust_batch_size: bool = False) -> Shape:
        """The shape that a value has in every run, inferred across calls and loops.

        It starts from what placeholders and variables declare, and is right after edits too. TF
        Serving concatenates requests whatever an input declares, so a declared batch of 1 counts
        as unknown. With `trust_batch_size` it is taken at its word, as converters take it.
        """
        check_values([value])
        return self._analyses.shapes(trust_batch_size=trust_batch_size).of(value)

    def elements(
        self, value: Value, *, trust_batch_size: bool = False
    ) -> tuple[int | None, ...] | None:
        """The elements of a small integer tensor such as a shape, flat; None for each unknown."""
        check_values([value])
        return self._analyses.shapes(trust_batch_size=trust_batch_size).elements(value)

    def has_effects(self, node: Node) -> bool:
        """Whether a node may do more than compute its outputs from its inputs.

        Reading state counts, and so does an unknown op. A call is judged by its functions.
        """
        if not isinstance(node, Node):
            raise EditError(f"{node!r} is not a node; for a value, write `value.node`")
        return not self._analyses.effects().is_free_of_effects(node)

    def skip(self, node: Node | Graph, reason: str) -> None:
        """Says why a candidate, a node or a whole function, is left as it is."""
        function, name = names_of(node.node if isinstance(node, Value) else node)
        self._skip_count += 1
        self._skips[Skip(function=function, node=name, reason=reason)] = None

    def warn(self, message: str) -> None:
        """Tells the user of a consequence that they may not expect."""
        self._warnings[message] = None

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to a figure in the report."""
        self._counts[name] += amount

    def record_error(self, name: str, error: float) -> None:
        """Reports how far an `approximate` pass has moved a tensor. The worst is kept."""
        self._errors[name] = max(error, self._errors.get(name, 0.0))

    @contextlib.contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Turns a refusal inside the block into a skip of `node`, and drops the nodes it added.

        A refusal that comes after the block has changed existing nodes fails the pass, since the
        rewrite is then half done. So build first, and edit last. A block that skips after building
        loses its nodes too.
        """
        outer, self._place, skip_count = self._place, node, self._skip_count
        with recording(self._model) as changes:
            try:
                yield
            except EditError as refusal:
                if not _only_adds(changes):
                    raise PassError(
                        f"an edit was refused after others were made: {refusal}"
                    ) from None
                _remove_added(self._model, changes)
                self.skip(node, str(refusal))
            else:
                if self._skip_count > skip_count and changes and _only_adds(changes):
                    _remove_added(self._model, changes)
        self._place = outer


def _only_adds(changes: Changes[Node]) -> bool:
    in_old_graphs = (n for n in changes.changed if n.graph.name not in changes.functions_added)
    return not (any(in_old_graphs) or changes.removed or changes.other or changes.functions_removed)


def _remove_added(model: Model, changes: Changes[Node]) -> None:
    by_graph: dict[Graph, list[Node]] = {}
    for node in changes.added:
        if node.graph.name not in changes.functions_added:
            by_graph.setdefault(node.graph, []).append(node)
    for graph, nodes in by_graph.items():
        graph.remove(*nodes)
    model.functions.remove(*(model.functions[name] for name in changes.functions_added))


def names_of(place: Graph | Node | None) -> tuple[str, str]:
    """The names of the function and the node."""
    if isinstance(place, Node):
        return place.graph.name, place.name
    return (place.name if place else ""), ""
