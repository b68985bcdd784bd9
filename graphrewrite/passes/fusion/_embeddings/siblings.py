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

from graphrewrite import Builder, Context, Node, Tensor, Value
from graphrewrite.passes.fusion._embeddings.ids import Lanes, Term
from graphrewrite.passes.fusion._embeddings.matching import readers, require_local

_MERGING_KERNELS = 20
"""About what it takes to join lookups and to split their results, so merging must save more."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Lookup(abc.ABC):
    """A computation from ids to `result`, which can share its kernels with others of its kind."""

    result: Node
    ids: Term
    kind: Hashable = None
    kernel_count: int
    """What it takes by itself, after its ids."""
    table: Value | None = None
    table_reader: Node | None = None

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
    groups = _siblings(lookups, ctx) if len(lookups) > 1 else []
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
    for group in (group for group in groups if len(group) > 1):
        reason = "its table has other readers, or too few tables fit in max_table_bytes"
        if _saved_kernels(group) < _MERGING_KERNELS:
            reason = "too few lookups of its kind run with it for merging to save kernels"
        for lookup in (lookup for lookup in group if lookup not in merged):
            ctx.skip(lookup.result, reason)
    return [lookup for lookup in lookups if lookup not in merged]


def _merge(lookups: Sequence[Lookup], table: JoinedTable) -> None:
    first = lookups[0].result
    # An anchor of its own gives the new nodes a name scope, and no lookup's colocation.
    anchor = first.graph.add("NoOp", name="merged_lookups/anchor")
    anchor.requested_device = first.device
    results = lookups[0].merged(Builder(anchor), lookups, table)
    first.graph.remove(anchor)
    first.graph.forward(dict(zip((lookup.result for lookup in lookups), results, strict=True)))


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
    by_result = {lookup.result: lookup for lookup in lookups}
    together = {node: group[0] for group in ctx.siblings(by_result) for node in group}
    groups = defaultdict(list)
    for node, lookup in by_result.items():
        with ctx.attempt(node):
            first = ctx.require(together.get(node), "it is in or behind TF1 control flow")
            ctx.require(not ctx.is_compiled(node), "XLA compiles it")
            nodes, row = [node], None
            if table := lookup.table:
                tensor = ctx.require(table.constant, "its table is not a constant")
                nodes, row = [node, table.node], (tensor.dtype, tensor.shape[1:])
            require_local(nodes, ctx)
            groups[first, type(lookup), lookup.kind, row].append(lookup)
    return list(groups.values())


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
