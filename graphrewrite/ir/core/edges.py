"""Node names, and the two spellings of an edge: `node:1` on top, `node:port:1` in a function."""

from __future__ import annotations

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.ir.types.op_families import MISSING


def top_spelling(value: Value) -> str:
    name = value._node._name
    return f"{name}:{value._index}" if value._index else name


def body_values(node: Node, port: str) -> list[Value]:
    """The outputs that a body means by `<node>:<port>`; a bare port name is its whole list."""
    if not port:
        return [node._output(0)]
    name, offset = split_tensor_name(port)
    if (index := split_tensor_name(f":{port}")[1]) is not None and offset is None:
        return [node._output(index)]
    slots = node._output_slots() or []
    if offset is not None and offset < len(slots) and slots[offset][:2] == (name, offset):
        return [node._output(offset)]  # The first port, which is usually the only one.
    found = [i for i, s in enumerate(slots) if s.port == name and offset in (None, s.offset)]
    definition = node._definition()
    is_empty_list = offset is None and definition and name in (p.name for p in definition.outputs)
    if found or (is_empty_list and node._output_slots() is not None):
        return [node._output(index) for index in found]
    if port not in node._outputs:
        node._outputs[port] = Value(node, len(slots) + len(node._outputs), port)
    return [node._outputs[port]]


def body_spelling(value: Value) -> str:
    node = value._node
    if value._port is not None:
        return f"{node._name}:{value._port}"
    slot = value._slot()
    if slot is None or node._is_boundary or node._op == MISSING:
        return top_spelling(value)
    return f"{node._name}:{slot.port}:{slot.offset}"
