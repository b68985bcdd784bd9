from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Value,
    ancestors,
    ops,
)
from graphrewrite.analysis.state import identity_of
from graphrewrite.ir.object_graph.objects import object_graph_of
from graphrewrite.ir.saved_model.init_op import add_initializers
from graphrewrite.ir.saved_model.resources import resource_id, restore_steps
from graphrewrite.ir.saved_model.savers import saver_of
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.lowering._shared import operands, shaped_like
from graphrewrite.passes.lowering._table_contents import (
    constant_behind,
    initial_contents,
    restored_contents,
)

_TABLES = (*sorted(ops.IMMUTABLE_TABLES), "MutableHashTable", "MutableHashTableV2")
_FINDS = ("LookupTableFind", "LookupTableFindV2")
_SIZES = ("LookupTableSize", "LookupTableSizeV2")
_EXPORTS = ("LookupTableExport", "LookupTableExportV2")
_FAN_OUT = 32
"""How many keys one step of a search compares with."""


@dataclass(frozen=True, kw_only=True)
class LowerTables(ModelPass):
    """Turns lookup tables that no signature writes into what converters take.

    A lookup of integers becomes a search among sorted constants, or one gather if the keys are
    close together, and its table is no longer initialized. The contents may come from constants,
    an asset file or the checkpoint.

    The only lookup of strings that ONNX has is a table from strings to int64, and TFLite has that
    too. So a table with string keys takes that form, filled from constants, and other values are
    gathered by its result. In a model with such a table, a comparison with a constant string
    becomes a lookup as well, since tf2onnx cannot compare strings.

    Freeze the variables and inline the functions first.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        tables: dict[Hashable, list[Node]] = {}
        for node in (node for graph in model.graphs for node in graph.find(*_TABLES)):
            tables.setdefault(identity_of(node), []).append(node)
        for handles in tables.values():
            with ctx.attempt(handles[0]):
                _lower_table(handles, ctx)
        finds = model.graph.find("LookupTableFindV2")
        if model.initializers and any(node.attrs.get("Tin") is DType.STRING for node in finds):
            for node in model.graph.find("Equal", "NotEqual"):
                with ctx.attempt(node):
                    _look_up_instead(node, ctx)


def _lower_table(handles: list[Node], ctx: Context) -> None:
    table, model = handles[0], ctx.model
    aliases = [ctx.aliases(node.outputs[0]) for node in handles]
    users = list(dict.fromkeys(node for each in aliases for node, _ in each.uses))
    readers = [node for node in users if node.op in (*_FINDS, *_SIZES)]
    writers = [node for node in users if node.op not in (*_FINDS, *_SIZES, *_EXPORTS)]
    is_sound = all(node.is_well_formed for node in (*handles, *users))
    ctx.require(is_sound, "the inputs or attributes of a node that uses it do not fit its op")
    has_strings = table.attrs["key_dtype"] is DType.STRING
    if not readers or (has_strings and _is_convertible(table, users)):
        return
    ctx.require(not object_graph_of(model), "the object graph names it; freeze the variables first")
    is_alone = all(source.node in handles for each in aliases for source in each.sources)
    ctx.require(is_alone and not any(each.escapes for each in aliases), "its handle is passed on")
    ctx.require(not any(node.can_be_fed for node in readers), "the result of a lookup can be fed")
    is_routed = any(v.node.op in ops.V1_CONTROL_FLOW for each in aliases for v in each.values)
    needs_handle = has_strings or any(node.op in _SIZES for node in readers)
    ctx.require(not (is_routed and needs_handle), "it is used inside TF1 control flow")
    keys, values = _contents(table, writers, ctx)

    finds = [node for node in readers if node.op in _FINDS]
    results = {node: _with_default(values, node, ctx) for node in finds}
    if has_strings and finds:
        is_flat = all(node.graph is model.graph for node in finds)
        ctx.require(is_flat, "a function looks strings up in it")
        ctx.require(model.kind == "saved_model", "only a SavedModel can fill a table of strings")
        ctx.require(len(keys) > 0, "it is empty")
        handle = _add_string_table(keys, model)
    for node in readers:
        b = Builder(node)
        if node.op in _SIZES:
            result = b.constant(len(keys), DType.INT64)
        elif has_strings:
            positions = b.LookupTableFindV2(handle, node.inputs[1], np.int64(len(keys)))
            result = b.GatherV2(results[node], positions, 0)
        else:
            flat = b.Cast(b.Reshape(node.inputs[1], [-1]), DstT=DType.INT64)
            found = _find_integers(b, flat, keys.astype(np.int64), results[node])
            result = shaped_like(b, found, node.inputs[1], ctx)
        _become(node, "Identity", [result])
    if table.op in ops.IMMUTABLE_TABLES and not any(node.op in _EXPORTS for node in users):
        for node in writers:
            _become(node, "NoOp", [])
    ctx.count("tables")


def _become(node: Node, op: str, inputs: list[Value]) -> None:
    """`Node.forward` would go on waiting for the table's handle, and so keep it."""
    released = node.producers
    node.become(op, inputs)
    node.colocated_with = ()
    node.graph.remove_unused(released)


def _is_convertible(table: Node, users: list[Node]) -> bool:
    imports = [node for node in users if node.op != "LookupTableFindV2"]
    return (
        (table.op, table.attrs["value_dtype"]) == ("HashTableV2", DType.INT64)
        and [node.op for node in imports] == ["LookupTableImportV2"]
        and all(value.constant for value in imports[0].inputs[1:])
    )


def _contents(table: Node, writers: list[Node], ctx: Context) -> tuple[Array, Array]:
    """Distinct keys, sorted, and their values."""
    if table.op in ops.IMMUTABLE_TABLES:  # Whichever initializer runs first fills it for good.
        for node in writers:
            ctx.require(node.op in ops.TABLE_INITIALIZERS, f"a {node.op} uses it")
        found = [initial_contents(node, table, ctx) for node in writers]
    else:
        steps = restore_steps(ctx.model).get(resource_id(table), [])
        restored = {step.node: step.restored for step in steps if len(step.restored) == 2}
        ctx.require(all(node in restored for node in writers), "the model writes it")
        found = [restored_contents(specs, ctx) for specs in restored.values()]
    ctx.require(bool(found), "nothing fills it")
    keys, values = found[0]
    is_same = all(np.array_equal(k, keys) and np.array_equal(v, values) for k, v in found[1:])
    ctx.require(is_same, "it is filled in several ways")
    ctx.require(keys.ndim == 1 and keys.shape == values.shape, "its keys and values do not pair up")
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    is_function = len(distinct) == len(keys) or np.array_equal(values[first][inverse], values)
    ctx.require(is_function, "a key has two values")
    return distinct, values[first]


def _with_default(values: Array, find: Node, ctx: Context) -> Array:
    default = constant_behind(find.inputs[2], "the default of a lookup varies", ctx)
    ctx.require(not default.shape, "the default of a lookup is no scalar")
    return np.concatenate([values, default.reshape(1)])


def _find_integers(b: Builder, x: Value, keys: Array, results: Array) -> Any:
    """`results` has the default last. tf2onnx compares integers exactly only with <=, >= and ==."""
    if not len(keys):
        return b.GatherV2(results, b.ZerosLike(x), 0)
    least, span = int(keys[0]), int(keys[-1]) - int(keys[0]) + 1
    if span <= 4 * len(keys):
        by_offset = np.full(span + 1, len(keys))
        by_offset[keys - least] = np.arange(len(keys))
        is_inside = b.LogicalAnd(b.GreaterEqual(x, least), b.LessEqual(x, int(keys[-1])))
        return b.GatherV2(results[by_offset], b.SelectV2(is_inside, b.Sub(x, least), span), 0)

    # A B-tree. Each level has the first key of each row below it, and repeats its last to fill up.
    levels = [keys]
    while len(levels[-1]) > _FAN_OUT:
        levels.append(levels[-1][::_FAN_OUT])
    column, position = b.ExpandDims(x, 1), None
    for level in reversed(levels):
        rows = np.pad(level, (0, -len(level) % _FAN_OUT), "edge").reshape(-1, _FAN_OUT)[:, 1:]
        row = rows[0] if position is None else b.GatherV2(rows, position, 0)
        offset = b.Sum(b.Cast(b.GreaterEqual(column, row), DstT=DType.INT32), 1)
        position = offset if position is None else b.AddV2(b.Mul(position, _FAN_OUT), offset)
        position = b.SelectV2(b.GreaterEqual(position, len(level)), len(level) - 1, position)
    is_found = b.Equal(b.GatherV2(keys, position, 0), x)
    return b.GatherV2(results, b.SelectV2(is_found, position, len(keys)), 0)


def _add_string_table(keys: Array, model: Model) -> Value:
    """A table from each key to its position."""
    taken = {resource_id(node).name for graph in model.graphs for node in graph.find(*ops.TABLES)}
    name = next(name for i in range(len(taken) + 1) if (name := f"strings_{i}") not in taken)
    b = Builder(model.graph)
    handle: Value = b.HashTableV2(
        key_dtype=DType.STRING, value_dtype=DType.INT64, shared_name=name, name=name
    )
    positions = np.arange(len(keys), dtype=np.int64)
    add_initializers(model, [b.LookupTableImportV2(handle, keys, positions)])
    return handle


def _look_up_instead(comparison: Node, ctx: Context) -> None:
    model = ctx.model
    if comparison.attrs.get("T") is not DType.STRING or comparison.can_be_fed:
        return
    x, word = sorted(operands(comparison, ctx), key=lambda value: isinstance(value.literal, bytes))
    ctx.require(isinstance(word.literal, bytes), "it compares with no single constant string")
    ctx.require(not any(model.graph.find(*ops.ENTERS)), "its graph has a TF1 loop")
    saver = saver_of(model)
    loading = ancestors([*model.initializers, *([saver.restore] if saver else [])])
    is_served = model.kind == "saved_model" and comparison not in loading
    ctx.require(is_served and not object_graph_of(model), "it may run before a table is filled")
    b, handle = Builder(comparison), _add_string_table(np.array([word.literal], object), model)
    position = b.LookupTableFindV2(handle, x, np.int64(1))
    _become(comparison, "Identity", [getattr(b, comparison.op)(position, 0)])
    ctx.count("comparisons of strings")
