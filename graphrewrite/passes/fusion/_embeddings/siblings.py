"""Decides which lookups can run as one, and which tables are concatenated for them."""

from __future__ import annotations

import abc
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrewrite import Builder, Context, Graph, Node, Tensor, Value, ops
from graphrewrite.analysis.placement import is_compiled, is_local
from graphrewrite.passes.fusion._embeddings.ids import Lanes, Term
from graphrewrite.passes.fusion._patterns import readers, supersede

_MERGING_KERNELS = 20
"""About what it takes to join lookups and to split their results, so merging must save more."""
_MANY_SIBLINGS = 4
"""With fewer, a lookup that stays apart is not worth a reason."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Lookup(abc.ABC):
    """A computation from ids to `result`, which can share its kernels with others of its kind."""

    result: Node
    ids: Term
    kind: Hashable
    kernel_count: int
    """What it takes by itself, after its ids."""
    table: Value | None = None
    table_reader: Node | None = None
    obstacle: str | None = None
    """Why it cannot be merged."""

    @classmethod
    @abc.abstractmethod
    def merged(cls, b: Builder, lookups: Sequence[Any], table: JoinedTable) -> Sequence[Value]:
        """The results of lookups of one kind, which come sorted by the form of their ids."""


class JoinedTable:
    """Constant tables, one below the other. They are read only when the model is written."""

    def __init__(self, parts: Sequence[Value]) -> None:
        self._tensors = {part: _tensor(part) for part in parts}
        lengths = [tensor.shape[0] for tensor in self._tensors.values()]
        self._offsets = dict(zip(parts, itertools.accumulate([0, *lengths]), strict=False))
        self._value = parts[0] if len(parts) == 1 else None

    def value(self, b: Builder) -> Value:
        """The one constant that all groups of lookups read."""
        if self._value is None:
            tensors = list(self._tensors.values())
            shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
            load = functools.partial(_concatenate, tensors)
            self._value = b.constant(Tensor.lazy(tensors[0].dtype, shape, load), name="table")
        return self._value

    def positions(self, lookups: Sequence[Lookup], lanes: Lanes, *, check_sign: bool) -> Value:
        """Where the lanes' ids point. One outside its own table gets a position that fails."""
        if len(self._tensors) == 1:
            return lanes.ids
        tables = [lookup.table for lookup in lookups if lookup.table]
        offsets = [self._offsets[table] for table in tables]
        limits = [self._tensors[table].shape[0] for table in tables]
        return lanes.shifted(offsets, limits, check_sign=check_sign)


def _tensor(table: Value) -> Tensor:
    assert table.constant is not None
    return table.constant


def _concatenate(tensors: Sequence[Tensor]) -> Any:
    return np.concatenate([tensor.numpy() for tensor in tensors])


def merge_siblings(lookups: Sequence[Lookup], max_table_bytes: int, ctx: Context) -> list[Lookup]:
    """Merges the lookups of one graph where that saves kernels, and returns the others."""
    if not lookups:
        return []
    groups = _siblings(lookups, ctx)
    group_of = {lookup: number for number, group in enumerate(groups) for lookup in group}
    merged: set[Lookup] = set()
    for tables, members in _table_sets(group_of, max_table_bytes):
        by_group = _grouped(members, group_of.__getitem__)
        if max(map(_saved_kernels, by_group)) >= _MERGING_KERNELS:
            table = JoinedTable(tables)
            for group in by_group:
                _merge(sorted(group, key=lambda lookup: lookup.ids.form), table)
                ctx.count("lookups merged", len(group))
            merged.update(members)
    for group in groups:
        if _saved_kernels(group) >= _MERGING_KERNELS:
            for lookup in (lookup for lookup in group if lookup not in merged):
                reason = "its table has other readers, or too few tables fit in max_table_bytes"
                ctx.skip(lookup.result, f"it is not merged with its siblings: {reason}")
    return [lookup for lookup in lookups if lookup not in merged]


def _merge(lookups: Sequence[Lookup], table: JoinedTable) -> None:
    first = lookups[0].result
    # An anchor of its own gives the new nodes a name scope, and no lookup's colocation.
    anchor = first.graph.add("NoOp", name="merged_lookups/anchor")
    anchor.requested_device = first.device
    results = lookups[0].merged(Builder(anchor), lookups, table)
    first.graph.remove(anchor)
    supersede([lookup.result for lookup in lookups], results)


def _saved_kernels(lookups: Sequence[Lookup]) -> int:
    runs = _grouped(lookups, lambda lookup: lookup.ids.form)
    for_ids = sum(len(lookup.ids.computed) for run in runs for lookup in run[1:])
    return for_ids + sum(lookup.kernel_count for lookup in lookups[1:])


def _grouped(items: Iterable[Any], key: Any) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _siblings(lookups: Sequence[Lookup], ctx: Context) -> list[list[Lookup]]:
    """Groups of one kind, in which each lookup runs whenever another does, and needs no other."""
    graph = lookups[0].result.graph
    order = graph.sorted()
    sinks, depths = _sinks(graph, order), _depths(order, {lookup.result for lookup in lookups})
    groups = []
    for together in _grouped(lookups, lambda one: (sinks[one.result], depths[one.result])):
        free = []
        for lookup in together:
            obstacle = lookup.obstacle or _obstacle(lookup, depths[lookup.result])
            if obstacle is None:
                free.append(lookup)
            elif len(together) >= _MANY_SIBLINGS:
                ctx.skip(lookup.result, f"it is not merged with its siblings: {obstacle}")
        groups += _grouped(free, lambda one: (type(one), one.kind, _row_type(one.table)))
    return groups


def _obstacle(lookup: Lookup, depth: int | None) -> str | None:
    table = lookup.table
    if depth is None:
        return "it is in or behind TF1 control flow"
    if table and not table.constant:
        return "its table is not a constant"
    if is_compiled(lookup.result):
        return "XLA compiles it"
    if not is_local(lookup.result) or (table and not is_local(table.node)):
        return "it is placed on an accelerator or on another task"
    return None


def _row_type(table: Value | None) -> Hashable:
    return table and (table.dtype, _tensor(table).shape[1:])


def _sinks(graph: Graph, order: Sequence[Node]) -> dict[Node, int]:
    """For each node, a bit for each fetch, feed and back edge that it leads to."""
    sinks: dict[Node, int] = {}
    bits = (1 << number for number in itertools.count())
    for node in reversed(order):
        users = (*node.consumers, *node.control_consumers)
        # What lies before a fed node may not run, whatever lies behind it.
        if node.can_be_fed or node.op in ops.NEXT_ITERATIONS:
            sinks[node] = next(bits) if node.inputs else 0
            continue
        sinks[node] = next(bits) if node.is_pinned or not users else 0
        for user in users:
            if user not in sinks:  # A function's result.
                sinks[user] = next(bits)
            sinks[node] |= sinks[user]
    return sinks


def _depths(order: Sequence[Node], results: set[Node]) -> dict[Node, int | None]:
    """The most lookups on any path to each node; None where a value may be dead or in a loop."""
    depths: dict[Node, int | None] = {}
    for node in order:
        before = [depths.get(producer, 0) for producer in node.producers]
        if node.op in ops.V1_CONTROL_FLOW or None in before:
            depths[node] = None
        else:
            depths[node] = max(filter(None, before), default=0) + (node in results)
    return depths


def _table_sets(
    group_of: Mapping[Lookup, int], max_bytes: int
) -> Iterable[tuple[list[Value], list[Lookup]]]:
    """The tables that may be joined, with all their lookups. No table is in two sets.

    Tables go together if the same groups read them, and nothing else does. So the signatures of a
    model go on sharing their weights.
    """
    by_table: dict[Value, list[Lookup]] = defaultdict(list)
    for lookup in group_of:
        if lookup.table:
            by_table[lookup.table].append(lookup)

    def audience(table: Value) -> Hashable:
        own = {lookup.table_reader for lookup in by_table[table]}
        is_private = own.issuperset(readers(table)) and not table.node.is_pinned
        return frozenset(map(group_of.get, by_table[table])) if is_private else table

    for tables in _grouped(by_table, audience):
        for fitting in _first_fit(tables, max_bytes):
            yield fitting, [lookup for table in fitting for lookup in by_table[table]]
    for lookups in _grouped((lookup for lookup in group_of if not lookup.table), group_of.get):
        yield [], lookups


def _first_fit(tables: Sequence[Value], capacity: int) -> list[list[Value]]:
    bins: list[list[Value]] = []
    room: list[int] = []
    for table in tables:
        size = _tensor(table).nbytes
        number = next((i for i, left in enumerate(room) if size <= left), len(bins))
        if number == len(bins):
            bins.append([])
            room.append(capacity)
        bins[number].append(table)
        room[number] -= size
    return bins
