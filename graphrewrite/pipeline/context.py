"""What a pass can ask the runner, and tell it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, TypeVar

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis import placement
from graphrewrite.analysis.algebra.expressions import Expr
from graphrewrite.analysis.algebra.formulas import Match
from graphrewrite.analysis.algebra.linear import linear_of
from graphrewrite.analysis.aliases import Aliases, Direction, aliases_of
from graphrewrite.analysis.cache import Analyses
from graphrewrite.analysis.effects import after_other_writes
from graphrewrite.analysis.shapes.axes import Axes
from graphrewrite.analysis.shapes.selections import data_input, selection_of
from graphrewrite.analysis.siblings import group_siblings
from graphrewrite.errors import Declined, EditError, PassError
from graphrewrite.ir.core.dims import Dim
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.linear import Linear
from graphrewrite.ir.core.module import recording
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value, check_values
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.pipeline.report import Skip

_T = TypeVar("_T")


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

    def dims(self, value: Value, *, trust_batch_size: bool = False) -> tuple[int | Dim, ...] | None:
        """Like `shape`, with a `Dim` for each unknown size; None if the rank is not known."""
        check_values([value])
        return self._analyses.dims(trust_batch_size=trust_batch_size).of(value)

    def sizes(self, value: Value) -> tuple[int | Dim, ...] | None:
        """Like `elements`, with a `Dim` for each unknown: those of `Shape(x)` are `dims(x)`."""
        check_values([value])
        return self._analyses.dims().elements(value)

    def axes(self, node: Node, *, trust_batch_size: bool = False) -> Axes | None:
        """What a node does to each axis. With None, any element may meet any other.

        The ranks of its inputs must be known, and so must the axes that they name.
        """
        return self._analyses.dims(trust_batch_size=trust_batch_size).axes(node)

    def selection(self, value: Value) -> tuple[Value, tuple[int | slice | None, ...]] | None:
        """The tensor that a slice, Split or Unpack cuts a value from, and the NumPy index for that.

        The index has an entry for each axis, and None for each new one.
        """
        node, shapes = value.node, self._analyses.shapes()
        if node.op not in ops.SELECTIONS or node.can_be_fed or not node.is_well_formed:
            return None
        dims = shapes.of(whole := data_input(node)).dims
        index = None if dims is None else selection_of(value, dims, shapes.elements)
        return None if index is None else (whole, index)

    def aliases(self, value: Value, *, direction: Direction = "both") -> Aliases:
        """The values that may hold the same tensor, across calls, branches and loops.

        `forward` gives only what the value becomes, and `backward` only where it comes from.
        """
        check_values([value])
        return aliases_of(value, direction)

    def linear(self, value: Value, *, axes: int = 1) -> Linear | None:
        """A float value as a product with constant weights, whose columns fill its last `axes`.

        It sees through matrix products, Einsum, 1x1 convolutions, Reshape, slices, sums and scales.
        """
        dims = self.shape(value).dims or ()
        width = Shape(dims[len(dims) - axes :]).size if axes <= len(dims) else None
        return linear_of(value, width, self._analyses.dims()) if width else None

    def formula(
        self, value: Value, pattern: Callable[..., Expr], *, rtol: float = 1e-5, **given: Any
    ) -> Match | None:
        """Finds whether a value is a formula of earlier ones, up to algebra.

        `pattern` is a function such as `lambda x: x * (1 + erf(x / sqrt(2))) / 2`, written with
        `graphrewrite.formulas`. Its parameters are bound to the nearest values that fit, and its
        keyword-only ones to constants. `given` binds some beforehand. Coefficients may differ by
        `rtol`. A sum with a constant of 4,096 or more never matches: it may be there to round.
        """
        check_values([value])
        return self._analyses.formulas().match(value, pattern, given, rtol)

    def siblings(self, nodes: Collection[Node]) -> list[list[Node]]:
        """Groups nodes of one graph that always run together, and do not depend on each other.

        A node in or behind TF1 control flow is in no group.
        """
        return group_siblings(nodes)

    def is_local(self, node: Node) -> bool:
        """Whether nothing ties a node to another task, an accelerator or a compiler's cluster."""
        return placement.is_local(node)

    def is_compiled(self, node: Node) -> bool:
        """Whether XLA compiles a node, or any call that leads to it."""
        return placement.is_compiled(node)

    def has_effects(self, node: Node) -> bool:
        """Whether a node may do more than compute its outputs from its inputs.

        Reading state counts, and so does an unknown op. A call is judged by its functions.
        """
        if not isinstance(node, Node):
            raise EditError(f"{node!r} is not a node; for a value, write `value.node`")
        return not self._analyses.effects().is_free_of_effects(node)

    def keep_effects(self, node: Node, old: Iterable[Value], new: Iterable[Value]) -> None:
        """Makes `node` wait for those of `old` that follow a side effect which `new` do not follow.

        Call it where a rewrite stops reading a value, such as a shape that it computes anew.
        """
        awaited = after_other_writes(old, new, self._analyses.effects())
        node.add_control_inputs(node.graph.control_edges_for(awaited))

    def require(self, found: _T | Literal[False] | None, reason: str) -> _T:
        """Returns `found`. If that is None or False, it ends the rule, or the block of `attempt`.

        The nodes that were added there go, and the report gives the reason for the candidate.
        """
        if found is None or found is False or found is np.False_:
            raise Declined(reason)
        return found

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
