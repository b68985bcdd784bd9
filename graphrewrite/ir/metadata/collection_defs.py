"""Where a MetaGraph's collections spell out names. One walk both finds and rewrites them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from google.protobuf.message import DecodeError

from graphrewrite.ir.core.holds import Hold
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

Visit: TypeAlias = Callable[[str, Hold], list[str]]
"""Takes a name and returns what is to stand there now: nothing if its node is gone."""

VARIABLE_COLLECTIONS = frozenset(
    {"variables", "trainable_variables", "local_variables", "model_variables", "global_step"}
    | {"moving_average_variables", "metric_variables", "trainable_resource_variables"}
)
_PAYLOADS = {
    **dict.fromkeys(VARIABLE_COLLECTIONS, "VariableDef"),
    "cond_context": "CondContextDef",
    "while_context": "WhileContextDef",
    "queue_runners": "QueueRunnerDef",
}
_NAME_FIELDS = {
    "VariableDef": ("variable_name", "initializer_name", "initial_value_name", "snapshot_name"),
    "CondContextDef": ("pred_name", "pivot_name"),
    "WhileContextDef": (
        *("pivot_name", "pivot_for_pred_name", "pivot_for_body_name"),
        *("loop_exit_names", "loop_enter_names", "maximum_iterations_name"),
    ),
    "QueueRunnerDef": ("queue_name", "enqueue_op_name", "close_op_name", "cancel_op_name"),
}


def is_bookkeeping(key: str, collection: Proto) -> bool:
    kind = collection.WhichOneof("kind")
    return kind == "node_list" or (kind == "bytes_list" and key in _PAYLOADS)


def walk(key: str, collection: Proto, visit: Visit) -> bool:
    """Visits the names in a collection, drops entries that lost one, and says if any are left."""
    if collection.WhichOneof("kind") == "node_list":
        entries = collection.node_list.value
        kept = _visit_all(entries, Hold.FOLLOW, visit)
    else:
        entries = collection.bytes_list.value
        walked = (_walk_payload(_PAYLOADS[key], payload, visit) for payload in entries)
        kept = [payload for payload in walked if payload is not None]  # type: ignore[misc]
    was_empty = not entries
    if kept != list(entries):
        entries[:] = kept
    return was_empty or bool(kept)


def _walk_payload(type_name: str, payload: bytes, visit: Visit) -> bytes | None:
    parse = getattr(schema, type_name).FromString
    try:
        message = parse(payload)
    except DecodeError:
        return payload
    if not _walk_message(message, visit):
        return None
    return payload if message == parse(payload) else message.SerializeToString(deterministic=True)


def _walk_message(message: Proto, visit: Visit) -> bool:
    is_whole = True
    for field in _NAME_FIELDS[message.DESCRIPTOR.name]:
        stored = getattr(message, field)
        names = [stored] * bool(stored) if isinstance(stored, str) else list(stored)
        visited = _visit_all(names, Hold.FOLLOW, visit)
        if len(visited) != len(names):
            is_whole = False
        elif not isinstance(stored, str):
            stored[:] = visited
        elif visited:
            setattr(message, field, visited[0])
    if "values_def" in message.DESCRIPTOR.fields_by_name:
        _walk_context(message, visit)
    return is_whole


def _walk_context(context: Proto, visit: Visit) -> None:
    values = context.values_def
    external = dict(values.external_values)
    listed, pairs = [], {}
    for outer in sorted(external):
        pair = _visit_all((outer, external[outer]), Hold.WEAK, visit)
        if len(pair) == 2:
            pairs[pair[0]] = pair[1]
    for name in values.values:
        if name in external:  # Listed without its pair, an outer tensor would count as a member.
            listed += [new for new in visit(name, Hold.WEAK) if new in pairs]
        else:
            listed += visit(name, Hold.MEMBER)
    if listed != list(values.values) or pairs != external:
        values.values[:] = dict.fromkeys(listed)
        values.external_values.clear()
        values.external_values.update(pairs)
    for index in reversed(range(len(context.nested_contexts))):
        nested = context.nested_contexts[index]
        kind = nested.WhichOneof("ctxt")
        if kind and not _walk_message(getattr(nested, kind), visit):
            del context.nested_contexts[index]


def _visit_all(names: Iterable[str], hold: Hold, visit: Visit) -> list[str]:
    return [new for name in names for new in visit(name, hold)]
