"""Runs some row-wise nodes on fewer rows than they had."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphrewrite import Builder, Context, DType, Node, Value, ops
from graphrewrite.passes.motion._rows import Operand, Rows
from graphrewrite.passes.motion._sizes import (
    Size,
    Sizes,
    dims_of,
    originates_size,
    reads_only_shape,
)

Use: TypeAlias = tuple[Node, int]
NewSizes: TypeAlias = Callable[[Node, Rows], Mapping[int, Size | Value]]
"""Gives, by axis, the sizes that change in the result of a node."""

_READS_STATE = ("ResourceGather", "LookupTableFindV2")
_CHECKS_ELEMENTS = ops.GATHERS | {*_READS_STATE, "GatherNd", "ReverseSequence", "StringToNumber"}
_FAILS_ON_INTEGERS = ("Div", "FloorDiv", "FloorMod", "Mod", "Pow", "RealDiv")


def may_fail(node: Node) -> bool:
    """Whether the elements of a row can make the node raise an error."""
    dtype = node.outputs[0].dtype
    is_division = node.op in _FAILS_ON_INTEGERS and not (dtype and dtype.is_floating)
    return is_division or node.op in _CHECKS_ELEMENTS or node.op in ops.DEBUG_OPS


def is_private(node: Node, ctx: Context) -> bool:
    """Whether only the readers of a node's results can tell how large those are."""
    is_hidden = not (node.named_by or node.can_be_fed or node.control_consumers)
    return is_hidden and node in node.graph and ctx.is_local(node)


def can_shrink(node: Node, rows: Rows, ctx: Context) -> bool:
    """Whether `Region.shrink` can run a node, which treats its rows alike, on fewer."""
    if not is_private(node, ctx) or not (node.is_pure or node.op in _READS_STATE):
        return False
    if reads_only_shape(node):  # It gets the old shape.
        return False
    if node.op in ops.FUSED_BATCH_NORMS and any(value.use_count for value in node.outputs[1:]):
        return False
    if node.op in ("Slice", "StridedSlice") and not ctx.selection(node.outputs[0]):
        return False
    if node.op == "EnsureShape":
        declared = node.attrs["shape"].dims
        if declared and any(declared[axis] is not None for axis in rows.axes):
            return False
    is_supported = node.op not in ops.TRANSPOSED_CONVOLUTIONS | ops.DEBUG_OPS
    return is_supported and not originates_size(node, ctx)


@dataclass
class Region:
    """Nodes that treat their rows alike, with the inputs that those rows come from."""

    rows: dict[Node, Rows] = field(default_factory=dict)
    operands: dict[Use, Operand] = field(default_factory=dict)

    def add(self, node: Node, rows: Rows, operands: Mapping[int, Operand]) -> None:
        self.rows[node] = rows
        self.operands.update({(node, slot): operand for slot, operand in operands.items()})

    @property
    def entries(self) -> list[Use]:
        """The inputs whose rows come from outside."""
        return [use for use in self.operands if not self._is_inner(use)]

    @property
    def exits(self) -> dict[Value, list[Use]]:
        """The values that are read with all their rows, and where."""
        found: dict[Value, list[Use]] = {}
        for value in (value for node in self.rows for value in node.outputs):
            for use in value.uses:
                if not self._is_inner(use) and not reads_only_shape(use[0]):
                    found.setdefault(value, []).append(use)
        return found

    def shrink(
        self,
        rewired: Mapping[Use, Value],
        new_sizes: NewSizes,
        sizes: Sizes,
        ctx: Context,
        *,
        forwarded: Mapping[Node, Value] | None = None,
        shape_readers: Iterable[Node] = (),
    ) -> None:
        """Edits the nodes in place, so that they keep their names, devices and control edges.

        `rewired` has what each entry and exit reads from now on. The nodes of `forwarded` become
        Identities. What reads a shape in the region, and `shape_readers`, get the old shapes.
        """
        forwarded = forwarded or {}
        readers = [c for node in self.rows for c in node.consumers if reads_only_shape(c)]
        stand_ins = sizes.stand_ins(dict.fromkeys([*readers, *shape_readers]))
        respelled = {
            node: found
            for node, rows in self.rows.items()
            if node not in forwarded and (found := _respelled(node, rows, new_sizes, sizes, ctx))
        }
        graph = next(iter(self.rows)).graph
        old = [
            value.node for node in (*respelled, *(n for n, _ in rewired)) for value in node.inputs
        ]
        for node, (_, parameters, _) in respelled.items():
            ctx.keep_effects(node, node.inputs[1:], [node.inputs[0], *parameters])
        for (node, slot), value in rewired.items():
            node.set_input(slot, value)
        for node, (op, parameters, attrs) in respelled.items():
            node.become(op, [node.inputs[0], *parameters], attrs=attrs)
        for node in self.rows:
            node.attrs.pop("_output_shapes", None)
        # One of these edits may leave the node of another unused, which removes it.
        for node, value in {**forwarded, **stand_ins}.items():
            if not node.is_removed:
                node.forward(value)
        graph.remove_unused([*old, *(value.node for value in (*stand_ins.values(), *sizes.spare))])

    def _is_inner(self, use: Use) -> bool:
        node, slot = use
        exact = self.operands[use].exact if use in self.operands else None
        return exact is not None and exact == self.rows.get(node.inputs[slot].node)


def _respelled(
    node: Node, rows: Rows, new_sizes: NewSizes, sizes: Sizes, ctx: Context
) -> tuple[str, list[Value], dict[str, Any]] | None:
    """A new op, parameters and attributes for a node whose own depend on the number of rows."""
    b = Builder(node)
    if node.op in ("Slice", "StridedSlice"):
        _, index = ctx.require(ctx.selection(node.outputs[0]), "the bounds of a slice vary")
        bounds, masks = strided_slice_arguments(index)
        return "StridedSlice", [b.shape(each) for each in bounds], {**masks, "Index": DType.INT32}
    is_implicit = node.op == "Squeeze" and not node.attrs["squeeze_dims"]
    if node.op not in ("Reshape", "BroadcastTo") and not is_implicit:
        return None
    changed = new_sizes(node, rows)
    dims = [changed.get(axis, size) for axis, size in enumerate(dims_of(node.outputs[0], ctx))]
    if node.op == "BroadcastTo":
        return node.op, [sizes.shape(dims)], {"Tidx": DType.INT32}
    return "Reshape", [sizes.target(dims)], {"Tshape": DType.INT32}


def strided_slice_arguments(
    index: Sequence[int | slice | None],
) -> tuple[list[list[int]], dict[str, int]]:
    """The begin, end and strides, and the masks, for a NumPy index."""

    def mask(holds: Callable[[Any], bool]) -> int:
        return sum(holds(entry) << bit for bit, entry in enumerate(index))

    ranges = [e if isinstance(e, slice) else slice(e or 0, (e or 0) + 1) for e in index]
    bounds = [
        [each.start or 0 for each in ranges],
        [each.stop or 0 for each in ranges],
        [each.step or 1 for each in ranges],
    ]
    return bounds, {
        "begin_mask": mask(lambda entry: isinstance(entry, slice) and entry.start is None),
        "end_mask": mask(lambda entry: isinstance(entry, slice) and entry.stop is None),
        "ellipsis_mask": 0,
        "new_axis_mask": mask(lambda entry: entry is None),
        "shrink_axis_mask": mask(lambda entry: isinstance(entry, int)),
    }


def sliced(b: Builder, x: Value, index: Sequence[int | slice | None]) -> Value:
    bounds, masks = strided_slice_arguments(index)
    result: Value = b.StridedSlice(x, *bounds, **masks)
    return result


def with_all_rows(
    b: Builder, use: Use, region: Region, sizes: Sizes, ctx: Context
) -> tuple[Value, Rows, list[Size]]:
    """An entry with a row for each row of its reader's result, those rows, and its sizes."""
    (node, slot), operand = use, region.operands[use]
    x, result = node.inputs[slot], dims_of(node.outputs[0], ctx)
    dims, rows = list(dims_of(x, ctx)), region.rows[node]
    if operand.exact:
        return x, operand.exact, dims
    if operand.rows is None:
        ctx.require(node.op in ops.ELEMENTWISE, f"'{node.name}' shares an operand between rows")
        dims[:0] = [1] * (len(result) - len(dims))
    own = operand.rows or rows
    for ours, theirs in zip(own.axes, rows.axes, strict=True):
        dims[ours] = result[theirs]
    return b.BroadcastTo(x, sizes.shape(dims)), own, dims
