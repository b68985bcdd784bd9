"""Tables that live as long as a Python object holds their handle, which a top graph cannot do."""

from __future__ import annotations

from graphrewrite.ir.core.calls import Call, CallKind, type_mismatch
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType

_PLAIN_CALLS = (CallKind.DIRECT, CallKind.PARTITIONED)
_NAMED_OPS = {
    "AnonymousHashTable": "HashTableV2",
    "AnonymousMutableHashTable": "MutableHashTableV2",
    "AnonymousMutableHashTableOfTensors": "MutableHashTableOfTensorsV2",
    "AnonymousMutableDenseHashTable": "MutableDenseHashTableV2",
}


def name_anonymous_tables(model: Module) -> None:
    """Makes each one of the top graph a table that lasts from run to run, as its object did."""
    for node in model.graph:
        for value in node.outputs:
            if value.dtype is DType.RESOURCE and (table := _maker_of(value)).op in _NAMED_OPS:
                table.op = _NAMED_OPS[table.op]
                table.attrs["shared_name"] = f"{node.name}/anonymous_table_{value.index}"


def _maker_of(handle: Value) -> Node:
    """A model that was loaded and saved again makes its tables in functions."""
    seen = set()
    while handle not in seen:
        seen.add(handle)
        call = Call.of(handle.node)
        if handle.node.op == "Identity" and handle.node.inputs:
            handle = handle.node.inputs[0]
        elif call and call.kind in _PLAIN_CALLS and not type_mismatch(call):
            handle = call.functions[0].results[handle.index]
    return handle.node
