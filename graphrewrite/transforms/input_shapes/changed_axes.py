"""Which axes of which tensors change their size along with the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.types.shapes import Shape, completed

Changes: TypeAlias = Mapping[Value, tuple[Shape, Shape]]
"""The old and the new shape of each input."""


class Axis(NamedTuple):
    """An axis of a tensor, and the size that it used to have."""

    tensor: Value
    position: int
    old_size: int

    def size(self, b: Builder) -> Value:
        """Its size as the model runs."""
        return b.GatherV2(b.Shape(self.tensor), self.position, 0)


class BakedInSize(NamedTuple):
    """A number in a node that may have been computed from the old size of an axis."""

    node: Node
    number: float
    axis: Axis
    follow: Callable[[Builder], None] | None
    """Computes the number from the new size instead, where that is possible."""
    is_certain: bool = False
    """Whether the graph tells that the number is a size."""


def infer(model: Model, inputs: Mapping[Value, Shape] | None = None) -> Shapes:
    """The model's shapes, if some inputs had those given."""
    return Shapes(model, given=inputs, trust_batch_size=True)


def nodes_run(model: Model, *, only_data: bool = False) -> Set[Node]:
    """All that the outputs need, in functions too. A TF1 export often holds its training too."""

    def needed(node: Node) -> Iterable[Node]:
        call = Call.of(node)
        producers = (value.node for value in node.inputs) if only_data else node.producers
        return (*producers, *(n for f in (call.functions if call else ()) for n in f))

    return ancestors((v.node for e in endpoints_of(model) for v in e.top.output_values), needed)


def changed_positions(old: Shape, new: Shape) -> list[int]:
    """The axes whose size `old` fixes, and `new` frees or changes."""
    if old.dims is None or new.rank not in (None, old.rank):
        return []
    sizes = enumerate(old.dims)
    return [i for i, size in sizes if size and (new.dims is None or new.dims[i] != size)]


class ChangedAxes:
    """Compares inference from the old shapes with inference in which the changed sizes are free."""

    def __init__(self, model: Model, changes: Changes) -> None:
        self._model = model
        self._freed: dict[Value, Shape] = {}
        self.input_sizes: set[int | None] = set()
        for value, (old, new) in changes.items():
            positions, dims = changed_positions(old, new), old.dims or ()
            self.input_sizes.update(dims[i] for i in positions)
            freed = Shape(None if i in positions else size for i, size in enumerate(dims))
            self._freed[value] = freed if positions else old
        # Read now, since a constant that is made to follow no longer tells the old size.
        before = infer(model, {value: old for value, (old, _) in changes.items()})
        self._inferred = {
            value: before.of(value)
            for graph in (model.graph, *model.functions.reachable([model.graph]))
            for node in graph
            for value in (*node.inputs, *node.outputs)
        }
        self.update()

    def update(self) -> None:
        """Infers the shapes again, after edits."""
        self.now = infer(self._model, self._freed)

    def old_shape(self, value: Value) -> Shape:
        return completed(self._inferred.get(value, Shape()), by=value.shape)

    def of(self, value: Value) -> list[Axis]:
        """The axes of a tensor that had a fixed size, and may now have another."""
        old, inferred = self.old_shape(value), self._inferred.get(value, Shape()).dims
        dims = old.dims or ()
        # Inference stops at a Keras 2 LSTM, for one. After that, all but the features may change.
        return [
            Axis(value, i, dims[i] or 0)
            for i in changed_positions(old, self.now.of(value))
            if (inferred and inferred[i]) or i < len(dims) - 1 or dims[i] in self.input_sizes
        ]

    def constants(self, value: Value) -> Sequence[int | None]:
        """The elements of a small integer tensor, with None for those that vary."""
        return self.now.elements(value) or ()

    def scalar(self, value: Value) -> int | None:
        return next(iter(self.constants(value)), None) if self.now.of(value).size == 1 else None


def with_entry(b: Builder, sizes: Value, count: int, position: int, entry: Value | int) -> Value:
    """`sizes` with one entry replaced. Unpack and Pack let shape inference see the others."""
    new = b.Cast(entry, DstT=sizes.dtype) if isinstance(entry, Value) else entry
    parts = enumerate(b.Unpack(sizes, num=count))
    return b.Pack([new if i == position else old for i, old in parts], T=sizes.dtype)


def slice_entries(node: Node, count: int, rank: int) -> dict[int, int]:
    """For each axis that a StridedSlice indexes, which of its `count` entries does so."""
    entries = [i for i in range(count) if not has_mask(node, "new_axis", i)]
    ellipsis = next((i for i in entries if has_mask(node, "ellipsis", i)), count)
    front, back = [i for i in entries if i < ellipsis], [i for i in entries if i > ellipsis]
    return dict(enumerate(front)) | dict(enumerate(back, rank - len(back)))


def has_mask(node: Node, mask: str, entry: int) -> bool:
    return bool(node.attrs[f"{mask}_mask"] >> entry & 1)
