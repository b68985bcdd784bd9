"""Gives each tensor list the one shape that all its elements have."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import (
    Builder,
    Call,
    CallKind,
    Context,
    DType,
    Function,
    Model,
    Node,
    Shape,
    Value,
    ops,
)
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
_FORWARDERS = ops.IDENTITIES | ops.V1_ROUTERS | ops.MERGES


def pin_element_shapes(model: Model, ctx: Context) -> bool:
    """Says whether anything changed."""
    # All shapes are asked for before the first edit, after which they would be inferred again.
    shapes = [(nodes, _element_shape(nodes, ctx)) for nodes in _lists(model)]
    vague = [
        (node, shape)
        for nodes, shape in shapes
        for node in (nodes if shape else ())
        if shape and node.op in _SHAPE_INPUTS and _declared(node, ctx) != shape
    ]
    unshaped = [
        (node, shape)
        for nodes, shape in shapes
        for node in (nodes if shape else ())
        if shape and node.op in _ITEM_READERS and not _is_reshaped(node.outputs[-1])
    ]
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


def _lists(model: Model) -> Iterator[list[Node]]:
    """The ops on each list, across calls and loops. A list that other ops touch is left out."""
    seen: set[Node] = set()
    for start in (node for graph in model.graphs for node in graph.find(*_SHAPE_INPUTS)):
        if start in seen:
            continue
        handles = dict.fromkeys(_handles(start)[:1])
        pending, is_closed = list(handles), True
        while pending:
            for alias in _aliases(pending.pop()):
                is_closed &= alias is not None
                if alias is not None and alias not in handles:
                    handles[alias] = None
                    pending.append(alias)
        nodes = (node for handle in handles for node in (handle.node, *handle.consumers))
        on_list = list(dict.fromkeys(node for node in nodes if node.op in _LIST_OPS))
        seen.update(on_list)
        if is_closed:
            yield on_list


def _handles(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.dtype is DType.VARIANT]


def _aliases(handle: Value) -> Iterator[Value | None]:
    """The handles one step away that may share its elements; None for one that is out of sight."""
    if handle.node.can_be_fed or handle.node.named_by:
        yield None
    for node in (handle.node, *handle.consumers):
        if node.op in _LIST_OPS:
            # A list of lists would mix the handles of both levels.
            yield from (
                [None] if node.attrs.get("element_dtype") is DType.VARIANT else _handles(node)
            )
        elif node.op in _FORWARDERS:
            yield from _handles(node)
        elif node.op in (ops.ARGUMENT, ops.RESULT):
            assert isinstance(node.graph, Function)
            calls = [Call.of(caller) for caller in node.graph.callers]
            if node.graph.named_by or not calls or None in calls:
                yield None
            for call in filter(None, calls):
                yield from _passed_with(handle, call)
        elif own_call := Call.of(node):
            yield from _passed_with(handle, own_call)
        else:
            yield None


def _passed_with(handle: Value, call: Call) -> Iterator[Value]:
    """The values on either side of a call that hold the same tensor as `handle`."""
    functions = call.functions
    incoming = [call.operands, *(function.arguments for function in functions)]
    if call.kind is CallKind.WHILE:
        sides = [[*incoming, functions[1].results, call.node.outputs]]
    else:
        sides = [incoming, [call.node.outputs, *(function.results for function in functions)]]
    for side in sides:
        for values in zip(*side, strict=False):
            if handle in values:
                yield from values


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


def _is_reshaped(item: Value) -> bool:
    return all(node.op == "Reshape" and index == 0 for node, index in item.uses)
