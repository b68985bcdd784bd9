"""Gives each tensor list the one shape that all its elements have."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import Builder, Context, DType, Model, Node, Shape, Value
from graphrewrite.ir.types.shapes import are_compatible

# Which input is `element_shape`.
_SHAPE_INPUTS = {
    **dict.fromkeys(("EmptyTensorList", "TensorListReserve"), 0),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack", "TensorListPopBack"), 1),
    **dict.fromkeys(("TensorListGetItem", "TensorListGather", "TensorListScatterV2"), 2),
}
# Which input is written to the list: one element, or a tensor whose rows are elements.
_ITEM_INPUTS = {"TensorListSetItem": 2, "TensorListPushBack": 1}
_ROWS_INPUTS = {
    **dict.fromkeys(("TensorListFromTensor", "TensorListScatterV2"), 0),
    "TensorListScatterIntoExistingList": 1,
}
_ITEM_READERS = ("TensorListGetItem", "TensorListPopBack")
_LIST_OPS = {*_SHAPE_INPUTS, *_ITEM_INPUTS, *_ROWS_INPUTS, "TensorListLength", "TensorListResize"}


def pin_element_shapes(model: Model, ctx: Context) -> bool:
    """Says whether anything changed."""
    # All shapes are asked for before the first edit, after which they would be inferred again.
    found = [(nodes, _element_shape(nodes, ctx)) for nodes in _lists(model, ctx)]
    shapes = [(node, shape) for nodes, shape in found if shape for node in nodes]
    vague = [(n, s) for n, s in shapes if n.op in _SHAPE_INPUTS and _declared(n, ctx) != s]
    unshaped = [(n, s) for n, s in shapes if n.op in _ITEM_READERS and not _is_reshaped(n)]
    has_changed = False
    for node, shape in vague:
        with ctx.attempt(node):
            index = _SHAPE_INPUTS[node.op]
            old = node.inputs[index]
            node.set_input(index, Builder(node).constant(shape.dims, old.dtype))
            node.graph.remove_unused([old.node])
            ctx.count("shapes pinned")
            has_changed = True
    for node, shape in unshaped:
        # Shape inference does not look into lists, so this is how the shape gets to what follows.
        with ctx.attempt(node):
            b, item = Builder(node), node.outputs[-1]
            item.redirect(b.Reshape(item, b.constant(shape.dims, DType.INT32)))
            has_changed = True
    return has_changed


def _lists(model: Model, ctx: Context) -> Iterator[list[Node]]:
    """The ops on each list, across calls and loops. A list that other ops touch is left out."""
    seen: set[Value] = set()
    for start in (node for graph in model.graphs for node in graph.find(*_SHAPE_INPUTS)):
        handles, nodes, escapes = _handles(start)[:1], list[Node](), False
        for handle in (handle for handle in handles if handle not in seen):
            aliases = ctx.aliases(handle)
            seen.update(aliases.values)
            near = [*(value.node for value in aliases.sources), *(n for n, _ in aliases.uses)]
            nodes += near
            handles += [other for node in filter(_is_list_op, near) for other in _handles(node)]
            escapes |= aliases.escapes
        if nodes and not escapes and all(map(_is_list_op, nodes)):
            yield list(dict.fromkeys(nodes))


def _is_list_op(node: Node) -> bool:
    # A list of lists would mix the handles of both levels.
    return node.op in _LIST_OPS and node.attrs.get("element_dtype") is not DType.VARIANT


def _handles(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.dtype is DType.VARIANT]


def _element_shape(nodes: list[Node], ctx: Context) -> Shape | None:
    """The shape of all that is written, if it is fully known and no op declares another."""
    written = set()
    for node in nodes:
        if node.op in _ITEM_INPUTS:
            written.add(ctx.shape(node.inputs[_ITEM_INPUTS[node.op]], trust_batch_size=True))
        elif node.op in _ROWS_INPUTS:
            dims = ctx.shape(node.inputs[_ROWS_INPUTS[node.op]], trust_batch_size=True).dims
            written.add(Shape(dims[1:] if dims else None))
    if len(written) != 1 or (shape := written.pop()).size is None:
        return None
    declared = (_declared(node, ctx) for node in nodes if node.op in _SHAPE_INPUTS)
    return shape if all(each and are_compatible(each, shape) for each in declared) else None


def _declared(node: Node, ctx: Context) -> Shape | None:
    """The node's `element_shape`, unless that is computed as the model runs."""
    operand = node.inputs[_SHAPE_INPUTS[node.op]]
    if ctx.shape(operand, trust_batch_size=True).rank == 0:
        return Shape()
    sizes = ctx.elements(operand, trust_batch_size=True)
    return None if sizes is None or None in sizes else Shape(sizes)


def _is_reshaped(reader: Node) -> bool:
    return all(node.op == "Reshape" and index == 0 for node, index in reader.outputs[-1].uses)
