"""Makes tensors that carried variables carry the variables' values instead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from graphrewrite.ir import typing_rules
from graphrewrite.ir.calls import Call
from graphrewrite.ir.function import Function
from graphrewrite.ir.holds import Hold
from graphrewrite.ir.node import Node
from graphrewrite.ir.types.attr_names import ASSIGNED_DEVICE, COLOCATION, READ_ONLY_INPUTS
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_families import ARGUMENT, RESULT
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ir.value import Value

_HANDLE_ATTRS = ("_handle_dtypes", "_handle_shapes")


def is_fetched(value: Value) -> bool:
    """Whether something outside the model knows this very tensor, and so its type."""
    references = value._node._references()
    return any(ref.hold is Hold.PIN and ref.index == value._index for ref in references)


def needs_reference(node: Node, slot: int) -> bool:
    """Whether a node may take an input as a TF1 reference, and not just its value."""
    definition = node._definition()
    if definition is None:
        return not node._is_boundary
    if not any(port.is_ref for port in definition.inputs):
        return False
    slots = node._input_slots()
    return slots is None or slot >= len(slots) or slots[slot].is_ref


def become(node: Node, op: str, inputs: Sequence[Value], tensor: Tensor | None = None) -> None:
    """Gives a node another op and inputs whatever its readers take. A Const holds `tensor`."""
    graph = node._graph
    definition = typing_rules.require_op(graph, op)
    ports = definition.inputs
    implied = {name for p in ports for name in (p.type_attr, p.number_attr, p.type_list_attr)}
    for name in sorted(node._proto.attr):
        is_kept = name in (COLOCATION, ASSIGNED_DEVICE) or name in definition.attr_kinds
        if name in implied or not (is_kept or (name.startswith("_") and tensor is None)):
            node._store_attr(name, None)
    node._proto.ClearField("experimental_type")
    graph._lazy_values.pop(node, None)
    graph._set_op(node, op)
    node._connect(inputs)
    for name, attr in typing_rules.infer_attrs(definition, inputs, node._proto.attr).items():
        node._store_attr(name, attr)
    if tensor is not None:
        node._store_attr("dtype", encode("dtype", tensor.dtype))
        node._write_constant(tensor)


def retype(types: Mapping[Value, tuple[DType, Shape]], *, sources: Iterable[Node]) -> None:
    """Changes the type of outputs of calls, of arguments, and of nodes that hand their input on.

    `sources` have changed already. The caller sees to it that whatever must agree with any of these
    is among them.
    """
    by_node: dict[Node, dict[int, tuple[DType, Shape]]] = {}
    for value, new in types.items():
        by_node.setdefault(value._node, {})[value._index] = new
    for node, outputs in by_node.items():
        _record_shapes(node, outputs)
        if node._op == ARGUMENT and node._is_boundary:
            _retype_boundary(node, *outputs[0])
        elif not Call.of(node):
            _retype_forwarder(node, outputs)
    changed = {n._output(0): (n.attrs["dtype"], n._output(0).shape) for n in sources} | dict(types)
    consumers: dict[Node, None] = {}
    for value, new in changed.items():
        for consumer, _ in value._uses:
            consumers[consumer] = None
            if consumer._op == RESULT and consumer._is_boundary:
                _retype_boundary(consumer, *new)
    for call in filter(None, map(Call.of, dict.fromkeys((*by_node, *consumers)))):
        call._store_types()
        if isinstance(slots := call.node.attrs.get(READ_ONLY_INPUTS), list):
            gone = {slot for slot, value in enumerate(call.node._inputs) if value in changed}
            call._store(READ_ONLY_INPUTS, [slot for slot in slots if slot not in gone])


def _retype_forwarder(node: Node, outputs: Mapping[int, tuple[DType, Shape]]) -> None:
    dtypes = node.attrs["T"]
    if isinstance(dtypes, list):
        dtypes = [outputs[i][0] if i in outputs else old for i, old in enumerate(dtypes)]
    else:
        dtypes = next(iter(outputs.values()))[0]
    node._store_attr("T", encode("T", dtypes))
    node._graph._set_op(node, node._op.removeprefix("Ref"))


def _retype_boundary(node: Node, dtype: DType, shape: Shape) -> None:
    function, index = node._graph, node.attrs["index"]
    assert isinstance(function, Function)
    proto = function._proto
    is_argument = node._op == ARGUMENT
    declared = (proto.signature.input_arg if is_argument else proto.signature.output_arg)[index]
    declared.type = dtype
    declared.ClearField("handle_data")
    declared.ClearField("experimental_full_type")
    node._store_attr("T", encode("T", dtype))
    if is_argument:
        node._store_attr("_output_shapes", encode("_output_shapes", [shape]))
        proto.resource_arg_unique_id.pop(index, None)
        for name in _HANDLE_ATTRS:
            node._store_attr(name, None)
    function._signature_changed(node)


def _record_shapes(node: Node, outputs: Mapping[int, tuple[DType, Shape]]) -> None:
    node._proto.ClearField("experimental_type")
    for name in ("output_shapes", "_output_shapes"):
        if shapes := node.attrs.get(name):
            shapes = [outputs[i][1] if i in outputs else old for i, old in enumerate(shapes)]
            node._store_attr(name, encode(name, shapes))
