"""Finds a model's tables, and inserts probes into a copy that record which rows are read."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite.execution.planning import probes
from graphrewrite.execution.staging.copies import counterpart
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import CONSTANTS, IMMUTABLE_TABLES, VARIABLES
from graphrewrite.runtime.worker.messages import Array

_FIND = "LookupTableFindV2"
# A probe records `-1 - (slot * _STRIDE + row)`, since the keys of branches are positive.
# Table `n` has slot `2 * n` for its rows, and a lookup table the next one for its size.
_STRIDE = 2**40
_LISTED = 3


@dataclass(frozen=True)
class Table:
    """Weights that are gathered from, or a lookup table."""

    name: str
    size: int | None  # That of a lookup table is known only once it is filled.
    readers: tuple[Node, ...]


def find_tables(scope: Scope) -> list[Table]:
    """The tables that are read at computed ids, in a fixed order."""
    readers: dict[tuple[Node, int | None], list[Node]] = {}
    for node in scope.find("Gather", "GatherV2", "ResourceGather", _FIND):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # It is no table then.
            if scope.constant(node.inputs[1]) is None:
                size = None if node.op == _FIND else scope.gathered_size(node)
                holder = _holder(node.inputs[0], scope)
                if size or holder.op in IMMUTABLE_TABLES:
                    readers.setdefault((holder, size), []).append(node)
    tables = [Table(holder.name, size, tuple(each)) for (holder, size), each in readers.items()]
    return sorted(tables, key=lambda table: table.name)


def _holder(value: Value, scope: Scope) -> Node:
    """The node that holds a table, or else a ValueError."""
    [origin] = scope.origins(value)
    node = origin.node
    if node.op in ("ReadVariableOp", "Cast", "Dequantize"):
        return _holder(node.inputs[0], scope)
    if node.op not in CONSTANTS | VARIABLES | IMMUTABLE_TABLES:
        raise ValueError(value.name)
    return node


def insert_probes(copy: Model, tables: Sequence[Table]) -> None:
    """Makes a copy of the model record the rows that it reads."""
    for number, table in enumerate(tables):
        for original in table.readers:
            node = counterpart(original, copy)
            b, (source, ids, *rest) = Builder(node), node.inputs
            if node.op == _FIND:
                # The table may be filled by an op that the lookup waits for.
                size = b.LookupTableSizeV2(source)
                size.node.add_control_inputs(node.control_inputs)
                node.add_control_inputs([_record(b, size, 2 * number + 1)])
                ids = _found_keys(b, node, source, ids, *rest)
            node.add_control_inputs([_record(b, b.Cast(ids, DstT=DType.INT64), 2 * number)])


def _found_keys(b: Builder, lookup: Node, table: Value, keys: Value, default: Value) -> Value:
    """A number for each of the keys that the table has."""
    keys = b.Reshape(keys, [-1])
    values = b.LookupTableFindV2(table, keys, default)
    values.node.add_control_inputs(lookup.control_inputs)
    found = b.GatherNd(keys, b.Where(b.NotEqual(values, default)))
    texts = found if keys.dtype is DType.STRING else b.AsString(found)
    hashes: Value = b.StringToHashBucketFast(texts, num_buckets=_STRIDE)
    return hashes


def _record(b: Builder, rows: Value, slot: int) -> Node:
    keys = b.Sub(np.int64(-1 - slot * _STRIDE), b.FloorMod(rows, np.int64(_STRIDE)))
    table = b.MutableHashTableV2(**probes.table_attrs(DType.INT64))
    insert: Node = b.LookupTableInsertV2(table, keys, keys)
    return insert


def notes_on_coverage(keys: Array, tables: Sequence[Table]) -> Iterator[str]:
    """How much the recorded keys reach of the tables that they do not cover, least first."""
    slots, rows = np.divmod(-1 - np.unique(keys[keys < 0]), _STRIDE)
    partial = []
    for number, table in enumerate(tables):
        size = table.size or int(rows[slots == 2 * number + 1].max(initial=0))
        if (count := int((slots == 2 * number).sum())) < size:
            unit = "rows" if table.size else "keys"
            partial.append((count / size, f"{count:,} of the {size:,} {unit} of {table.name!r}"))
    if partial:
        listed = ", ".join(text for _, text in sorted(partial)[:_LISTED])
        more = f", and a part of {len(partial) - _LISTED} more tables" * (len(partial) > _LISTED)
        yield f"The inputs reached {listed}{more}; the rest was not compared"
