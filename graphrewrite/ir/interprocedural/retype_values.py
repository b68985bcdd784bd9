"""Changes the types of tensors, together with the attributes and signatures that declare them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.type_checks import change_op
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import OUTPUT_SHAPES, READ_ONLY_INPUTS
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_defs import Port, Slot
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ops import ARGUMENT, RESULT

_HANDLE_ATTRS = ("_handle_dtypes", "_handle_shapes")
_ELEMENT_ATTRS = ("element_dtype", "dtype")  # Of a TensorList op, and of a TensorArray.

Use: TypeAlias = tuple[Node, int]
"""An input of a node, by its position."""


def retype(types: Mapping[Value, tuple[DType, Shape]], *, sources: Iterable[Node]) -> None:
    """Makes calls, arguments and forwarding nodes carry variables' values in place of handles.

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
    calls = (Call.of(node, batched=True) for node in dict.fromkeys((*by_node, *consumers)))
    for call in filter(None, calls):
        call._store_types()
        if isinstance(slots := call.node.attrs.get(READ_ONLY_INPUTS), list):
            gone = {slot for slot, value in enumerate(call.node._inputs) if value in changed}
            call._store(READ_ONLY_INPUTS, [slot for slot in slots if slot not in gone])


def convert_dtypes(
    outputs: Mapping[Value, DType], inputs: Mapping[Use, DType], constants: Mapping[Node, Tensor]
) -> list[Node]:
    """Gives outputs and inputs other dtypes, and adds a Cast where an edge's ends then differ.

    The caller lists all inputs and outputs that share a type attribute or a function's signature,
    and the new value of each Const. The dtype given for a TensorList or TensorArray is that of its
    elements. A pinned name keeps its dtype. Returns the Casts whose input or output has changed.
    """
    for node in dict.fromkeys(v._node for v in outputs if v._node.is_pinned):
        if len(node.outputs) == 1:
            _hand_over_name(node)
    wanted = {use: value.dtype for value in outputs for use in value._uses if _is_array(value)}
    wanted |= {use: dtype for use, dtype in inputs.items() if _is_array(use[0]._inputs[use[1]])}

    changes: dict[Node, list[tuple[Iterable[Port], Slot | None, DType]]] = {}
    for value, dtype in outputs.items():
        op = value._node._definition()
        changes.setdefault(value._node, []).append((op.outputs if op else (), value._slot(), dtype))
    slots = {node: node._input_slots() for node, _ in inputs}
    for (node, index), dtype in inputs.items():
        op, own = node._definition(), slots[node]
        slot = own[index] if own else None
        changes.setdefault(node, []).append((op.inputs if op else (), slot, dtype))
    calls = {node: call for node in changes if (call := Call.of(node))}
    for node, ports in changes.items():
        node._proto.ClearField("experimental_type")
        if node in constants:
            change_op(node, "Const", [], {"value": constants[node]}, is_retyping=True)
        elif node._is_boundary:
            _convert_boundary(node, ports[0][2])
        elif node not in calls:
            for declared, slot, dtype in ports:
                _convert_port(node, declared, slot, dtype)
    for call in calls.values():
        call._store_types()

    casts: dict[tuple[Value, DType | None], Value] = {}
    touched = {node: None for node in changes if node._op == "Cast"}
    for (node, index), taken in wanted.items():
        value = node._inputs[index]
        if node._op == "Cast":
            node._store_attr("SrcT", encode("SrcT", value.dtype))
            touched[node] = None
        elif value.dtype is not taken:
            if (value, taken) not in casts:
                casts[value, taken] = _cast(value, taken)
            node._rewire(index, casts[value, taken])
    return list(touched)


def _is_array(value: Value) -> bool:
    return value.dtype not in (DType.RESOURCE, DType.VARIANT)


def _hand_over_name(node: Node) -> None:
    """Moves a node's name, and all that refers to it, to a new Identity of its output."""
    graph, name = node._graph, node._name
    graph._set_name(node, graph.unique_name(f"{name}/{node._op}"))
    heir = graph.add("Identity", node.outputs, name=name)
    for reference in graph._references.pop(node):
        graph._hold(reference, heir)


def _convert_port(node: Node, ports: Iterable[Port], slot: Slot | None, dtype: DType) -> None:
    assert slot is not None
    port = next(port for port in ports if port.name == slot.port)
    if slot.dtype in (DType.RESOURCE, DType.VARIANT):
        for name in filter(node._attr_kind, _ELEMENT_ATTRS):
            node._store_attr(name, encode(name, dtype))
    elif port.type_list_attr:
        dtypes = list(node.attrs[port.type_list_attr])
        dtypes[slot.offset] = dtype
        node._store_attr(port.type_list_attr, encode(port.type_list_attr, dtypes))
    else:
        node._store_attr(port.type_attr, encode(port.type_attr, dtype))


def _convert_boundary(node: Node, dtype: DType) -> None:
    is_argument = node._op == ARGUMENT
    if node.attrs["T"] in (DType.RESOURCE, DType.VARIANT):
        dtype = node.attrs["T"]  # Only the record of its elements is out of date.
    _retype_boundary(node, dtype, node._output(0).shape if is_argument else Shape())


def _cast(value: Value, dtype: DType | None) -> Value:
    node = value._node
    builder = Builder(node._graph if node._is_boundary else node)
    # Named without a further slash, which could clash with the nodes of an inlined call.
    cast: Value = builder.Cast(value, DstT=dtype, name=f"{node._name.rpartition('/')[2]}_{dtype}")
    return cast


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
        node._store_attr(OUTPUT_SHAPES, encode(OUTPUT_SHAPES, [shape]))
        proto.resource_arg_unique_id.pop(index, None)
        for name in _HANDLE_ATTRS:
            node._store_attr(name, None)
    function._signature_changed(node)


def _record_shapes(node: Node, outputs: Mapping[int, tuple[DType, Shape]]) -> None:
    node._proto.ClearField("experimental_type")
    for name in ("output_shapes", OUTPUT_SHAPES):
        if shapes := node.attrs.get(name):
            shapes = [outputs[i][1] if i in outputs else old for i, old in enumerate(shapes)]
            node._store_attr(name, encode(name, shapes))
