"""Finds the constants into which an exporter wrote the sizes that inputs used to have."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.edits.recorded_shapes import Downstream
from graphrewrite.ir.model import Model
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.pipeline.context import Context

# Ops that are told sizes, with the inputs that tell them. Attributes may as well.
_SIZE_INPUTS = {
    **dict.fromkeys(op_families.WHILES, slice(None)),
    **dict.fromkeys(("Less", "Tile", "BroadcastTo"), slice(1, 2)),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack", "SplitV"), slice(1, 2)),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"), slice(1, 2)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), slice(1)),
    **dict.fromkeys(("EnsureShape", "TensorArrayGatherV3", "XlaCallModule"), slice(0)),
    "Slice": slice(2, 3),
}
_BROADCASTING = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "SelectV2")
_SHAPE_ATTRS = ("shape", "element_shape", "Sout")
_NODES_NAMED = 3


class HardCoding:
    """Make it before the shapes change, and ask afterwards."""

    def __init__(self, model: Model, changes: Iterable[tuple[Shape, Shape]]) -> None:
        self._old_sizes = {size for old, new in changes for size in _split(old, new)[1]}
        shapes = Shapes(model, trust_batch_size=True)
        self._old_inputs = {
            (graph.name, node.name): [shapes.of(value) for value in node.inputs]
            for graph in (model.graph, *model.functions.reachable([model.graph]))
            for node in graph.find("Reshape", *_BROADCASTING, *_SIZE_INPUTS)
        }

    def warn(self, downstream: Downstream, shapes: Shapes, ctx: Context) -> None:
        found: dict[str, dict[str, None]] = {}
        for region in downstream.regions.values():
            for node in region.nodes:
                old_inputs = self._old_inputs.get((region.origin, node.name))
                if old_inputs and self._is_hard_coded(node, old_inputs, shapes):
                    found.setdefault(node.op, {})[node.name] = None
        for op, names in sorted(found.items()):
            listed = ", ".join(map(repr, list(names)[:_NODES_NAMED]))
            more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
            ctx.warn(
                f"An old size seems to be hard-coded in the {op} {listed}{more}. With any other "
                "size, the model may fail or give wrong results."
            )

    def _is_hard_coded(self, node: Node, old_inputs: list[Shape], shapes: Shapes) -> bool:
        if node.op == "Less" and not any(reader.op == "LoopCond" for reader in node.consumers):
            return False
        if node.op in _BROADCASTING:
            return _is_held_back(old_inputs, [shapes.of(value) for value in node.inputs])
        splits = [_split(old, shapes.of(v)) for old, v in zip(old_inputs, node.inputs, strict=True)]
        lost = {size for _, sizes in splits for size in sizes}
        if node.op == "Reshape":
            return bool(lost) and _fixes(shapes.elements(node.inputs[1]) or (), *splits[0])
        told = [shapes.elements(value) for value in node.inputs[_SIZE_INPUTS[node.op]]]
        for name in _SHAPE_ATTRS:
            attr = node.attrs.get(name, [])
            told += [
                s.dims for s in (attr if isinstance(attr, list) else [attr]) if isinstance(s, Shape)
            ]
        told_sizes = {size for sizes in told for size in sizes or ()}
        if node.op not in ("BroadcastTo", "Slice", "EnsureShape", "Conv2DBackpropInput"):
            told_sizes.discard(1)  # It is far more often a count or a factor.
        return not told_sizes.isdisjoint(lost | self._old_sizes)


def _split(old: Shape, new: Shape) -> tuple[list[int], list[int]]:
    """The sizes that `old` knows: those that `new` keeps, and those that it does not."""
    olds = old.dims or ()
    news = new.dims if new.dims is not None and new.rank == old.rank else (None,) * len(olds)
    known = [(a, b) for a, b in zip(olds, news, strict=True) if a is not None]
    return [a for a, b in known if a == b], [a for a, b in known if a != b]


def _is_held_back(old: list[Shape], new: list[Shape]) -> bool:
    """Whether one operand still has a size that another has lost, as a position table does."""

    def sizes(shape: Shape) -> set[tuple[int, int]]:
        from_the_end = enumerate(reversed(shape.dims or ()))
        return {(axis, size) for axis, size in from_the_end if size is not None and size > 1}

    lost = set().union(*(sizes(a) - sizes(b) for a, b in zip(old, new, strict=True) if b.dims))
    return any(sizes(shape) & lost for shape in new)


def _fixes(target: Iterable[int | None], kept: list[int], lost: list[int]) -> bool:
    """Whether the target of a Reshape has more in it than the sizes that stay account for."""
    target = list(target)
    literal = [size for size in target if size is not None and size > 0]
    if literal and len(literal) == len(target):
        return True
    # Except at the front, a 1 is just a new axis.
    suspects = {*target[:1], *(size for size in literal if size != 1)}
    return math.prod(kept) % math.prod(literal) != 0 or bool(suspects & (set(lost) - set(kept)))
