from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee, Node, Rules, UsageError, ops
from graphrewrite.passes.fusion._embeddings.columns import columns_of, concatenate_without_unpacking
from graphrewrite.passes.fusion._embeddings.dense_lookups import DenseLookup
from graphrewrite.passes.fusion._embeddings.ids import Terms
from graphrewrite.passes.fusion._embeddings.segment_reductions import Indicator, SparseLookup
from graphrewrite.passes.fusion._embeddings.siblings import Lookup, merge_siblings
from graphrewrite.passes.fusion._embeddings.sparse_inputs import (
    drop_idle_reshape,
    index_buckets_like_dense_ids,
)
from graphrewrite.passes.fusion._embeddings.sparse_lookups import REDUCTIONS, match_sparse_lookup
from graphrewrite.passes.fusion._embeddings.tables import reduce_table_directly, table_rules


@dataclass(frozen=True, kw_only=True)
class FuseEmbeddings(GraphPass):
    """Runs the embedding lookups of a recommender in few kernels.

    Each `safe_embedding_lookup_sparse`, which is what a feature column runs, becomes a segment
    reduction. A constant table's shards are joined, and `max_norm` is applied ahead of time.

    Sibling lookups, sparse or dense, then share one hash, one table and one gather or reduction,
    where that saves kernels; so do indicator columns. Siblings have rows of the same width, and are
    needed for the same outputs. Their batch sizes may differ, and dense ones that are concatenated
    take fewer kernels still. An id that is outside its own table still fails, though the message
    may give it as -1.

    The pass expects frozen weights, inlined calls and folded constants, as within `serve`. It
    emits ops that converters lack.

    Options:
        max_table_bytes: The largest table that it makes from others. Each is in memory about twice
            while it is written.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    max_table_bytes: int = 2**26

    def __post_init__(self) -> None:
        if self.max_table_bytes < 0:
            raise UsageError("max_table_bytes cannot be negative.")

    def run(self, graph: Graph, ctx: Context) -> None:
        if not any(graph.find(*REDUCTIONS, *ops.GATHERS, "OneHot")):
            return
        if malformed := next((n for n in graph if n.is_pure and not n.is_well_formed), None):
            ctx.skip(malformed, "it is malformed, so the lookups in its graph are left as they are")
            return
        Rules([index_buckets_like_dense_ids, drop_idle_reshape]).run(graph, ctx)
        table_rules(self.max_table_bytes, ctx).run(graph, ctx)
        terms = Terms(ctx)
        sparse = _matches(graph.find(*REDUCTIONS), match_sparse_lookup, terms, ctx)
        if sparse:
            ctx.count("sparse lookups fused", len(sparse))
        sparse += _matches(graph.find("Sum"), Indicator.match, terms, ctx)
        for lookup in merge_siblings(sparse, self.max_table_bytes, ctx):
            if isinstance(lookup, SparseLookup):
                lookup.rewrite_alone()
        Rules([reduce_table_directly]).run(graph, ctx)
        columns = {v: c for n in graph.find("ConcatV2") for v, c in columns_of(n, ctx).items()}
        match_dense = functools.partial(DenseLookup.match, columns)
        dense = _matches(graph.find(*ops.GATHERS), match_dense, Terms(ctx), ctx)
        merge_siblings(dense, self.max_table_bytes, ctx)
        Rules([concatenate_without_unpacking]).run(graph, ctx)


def _matches(
    nodes: Iterable[Node], match: Callable[..., Lookup | None], terms: Terms, ctx: Context
) -> list[Lookup]:
    lookups = []
    for node in nodes:
        with ctx.attempt(node):
            lookups.append(match(node, terms, ctx))
    return [*filter(None, lookups)]
