"""Tables that live as long as a Python object holds their handle, which a top graph cannot do."""

from __future__ import annotations

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.saved_model.resources import resource_id, resource_of
from graphrewrite.ir.types.dtypes import DType

NAMED_OPS = {
    "AnonymousHashTable": "HashTableV2",
    "AnonymousMutableHashTable": "MutableHashTableV2",
    "AnonymousMutableHashTableOfTensors": "MutableHashTableOfTensorsV2",
    "AnonymousMutableDenseHashTable": "MutableDenseHashTableV2",
}


def name_anonymous_tables(model: Module) -> int:
    """Makes each one of the top graph last from run to run, as its object did. Counts them."""
    values = (v for node in model.graph for v in node.outputs if v.dtype is DType.RESOURCE)
    tables = {table: None for v in values if (table := resource_of(v)) and table.op in NAMED_OPS}
    for table in tables:
        attrs = {"shared_name": resource_id(table).name}
        table.become(NAMED_OPS[table.op], table.inputs, attrs=attrs)
    return len(tables)
