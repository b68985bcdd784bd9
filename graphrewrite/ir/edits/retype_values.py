"""Makes tensors that carried variables carry the variables' values instead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import READ_ONLY_INPUTS
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_families import ARGUMENT, RESULT
from graphrewrite.ir.types.shapes import Shape

_HANDLE_ATTRS = ("_handle_dtypes", "_handle_shapes")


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
