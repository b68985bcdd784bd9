"""The pass that computes only the real tokens of padded sequences."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Declined,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ancestors,
    ops,
)
from graphrewrite.passes.motion._liveness import Liveness, Sequence
from graphrewrite.passes.motion._masks import Masks
from graphrewrite.passes.motion._open_sizes import name_open_length
from graphrewrite.passes.motion._packing import Packing, live_positions
from graphrewrite.passes.motion._picks import Pick
from graphrewrite.passes.motion._regions import Region, can_shrink, may_fail, with_all_rows
from graphrewrite.passes.motion._rows import PRODUCTS, Rows, data_consumers, is_product, operands_of
from graphrewrite.passes.motion._sizes import Size, Sizes, dims_of, reads_only_shape

# With these, finding and copying the real tokens costs at most 3% where there is no padding.
_MIN_WEIGHTS = 2**22
_MIN_WEIGHTS_PER_COPIED_ELEMENT = 256

_READ_IN_FULL = (
    "every position of its result is needed, the padded ones too; to skip those, let each output "
    "be pooled by the mask, multiplied by it, or be a single position"
)
_TOO_SMALL = "its layers are too small to repay gathering the real tokens; see `even_if_small`"


@dataclass(frozen=True, kw_only=True)
class SkipPadding(GraphPass):
    """Runs the row-wise layers of a padded batch on its real tokens only.

    It finds from the graph that padded positions cannot reach an output: attention masks them, and
    each output is pooled by a mask, multiplied by one, or is a single position. A mask that lowers
    a score by 10,000 or more counts as exact. Each run gathers the tokens that it needs, and only
    attention sees the padded layout. No control flow is added.

    A padded position that is read is computed too. So is all of an example that has no real token,
    or whose mask lowers a score by less. Lookups still see every position. A graph with TF1 control
    flow, and one that XLA compiles, stays as it is.

    Freeze the variables first.

    Options:
        even_if_small: Also rewrites layers with fewer than 4 million weights in all, or with few
            for each element that is copied. A batch without padding may then lose more than 3%.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    even_if_small: bool = False

    def run(self, graph: Graph, ctx: Context) -> None:
        weights = _weights(graph.find(*sorted(PRODUCTS)))
        if graph.has_v1_control_flow or weights < (1 if self.even_if_small else _MIN_WEIGHTS):
            return
        if any(graph.find("Softmax")):
            Rules([name_open_length]).run(graph, ctx)
        while self._pack_first(graph, ctx):
            pass

    def _pack_first(self, graph: Graph, ctx: Context) -> bool:
        """Returns whether it has packed a region, and others remain to be looked at again."""
        masks = Masks(graph, ctx)
        liveness = Liveness(graph, masks, ctx)
        for softmax in liveness.read_in_full[:1]:
            _explain(softmax, ctx)
        read_in_full = set(map(masks.of_scores, liveness.read_in_full))
        candidates = [
            (sequence, dims, region)
            for sequence in liveness.sequences()
            if not all(isinstance(demand, Pick) for demand in sequence.demands)
            if read_in_full.isdisjoint(sequence.demands) or self.even_if_small
            for dims, region in _regions(sequence, ctx).items()
        ]
        for sequence, dims, region in candidates:
            with ctx.attempt(next(iter(region.rows))):
                ctx.require(self.even_if_small or _is_large(region, ctx), _TOO_SMALL)
                _pack(region, dims, sequence, masks, ctx)
                return region is not candidates[-1][2]
        return False


def _explain(softmax: Node, ctx: Context) -> None:
    after = ancestors([softmax], data_consumers)
    if not any(node.op in ops.GATHERS for node in after):  # As where the tokens are packed already.
        ctx.skip(softmax, _READ_IN_FULL)


def _weights(nodes: Iterable[Node]) -> int:
    tensors = (x.constant for node in nodes if is_product(node) for x in node.inputs)
    return sum(tensor.size for tensor in tensors if tensor)


def _row_size(value: Value, rows: Rows, ctx: Context) -> int | None:
    dims = ctx.shape(value).dims or ()
    return math.prod(size or 0 for axis, size in enumerate(dims) if axis not in rows.axes) or None


def _regions(sequence: Sequence, ctx: Context) -> dict[tuple[Size, Size], Region]:
    """By batch size and length, the dense layers and the row-wise nodes that follow them."""
    regions: dict[tuple[Size, Size], Region] = {}
    inside: set[Node] = set()

    def lie_together(rows: Rows | None, value: Value) -> bool:
        is_leading = rows is not None and (rows.batch, rows.axis) == (0, 1)
        return bool(rows and (is_leading or rows.flat) and _row_size(value, rows, ctx))

    for node, rows in sequence.rows.items():
        if not _weights([node]) and not any(value.node in inside for value in node.inputs):
            continue
        operands = operands_of(node, rows, ctx)
        if not operands or may_fail(node) or not can_shrink(node, rows, ctx):
            continue
        if all(lie_together(rows, value) for value in node.outputs if value.use_count) and all(
            lie_together(each.rows, node.inputs[slot]) if each.rows else node.op in ops.ELEMENTWISE
            for slot, each in operands.items()
        ):
            sizes = rows.sizes(dims_of(node.outputs[0], ctx))
            if _weights([node]) or sizes in regions:
                regions.setdefault(sizes, Region()).add(node, rows, operands)
                inside.add(node)
    return regions


def _is_large(region: Region, ctx: Context) -> bool:
    copied = {(n.inputs[slot], region.operands[n, slot].rows) for n, slot in region.entries}
    copied |= {(value, region.rows[value.node]) for value in region.exits}
    elements = sum(_row_size(value, rows or Rows(1, 0), ctx) or 0 for value, rows in copied)
    return _weights(region.rows) >= max(_MIN_WEIGHTS, _MIN_WEIGHTS_PER_COPIED_ELEMENT * elements)


def _pack(
    region: Region, dims: tuple[Size, Size], sequence: Sequence, masks: Masks, ctx: Context
) -> None:
    first = next(iter(region.rows))
    ctx.require(not ctx.is_compiled(first), "XLA compiles it, and needs sizes that do not vary")
    b, later = Builder(first), ancestors(region.rows, lambda node: node.users)
    ends = [node for node in later if node.named_by or node.can_be_fed or not node.use_count]
    sizes = Sizes(b, later, ctx)
    entries = {use: with_all_rows(b, use, region, sizes, ctx) for use in region.entries}
    features = {
        (x, rows): None
        for (node, slot), (x, rows, _) in entries.items()
        if masks.is_fed_feature(node.inputs[slot])
    }
    live = live_positions(b, sequence.demands, features, dims, sizes, ctx)
    shape_readers = _shape_readers_before(live, later, masks.computed)
    _require_same_inputs(live, ends, ctx)
    packing = Packing(b, live, dims, sizes)
    pack = functools.cache(packing.packed)
    rewired = {use: pack(x, rows, tuple(own)) for use, (x, rows, own) in entries.items()}
    for value, uses in region.exits.items():
        rewired |= dict.fromkeys(uses, packing.padded(value, region.rows[value.node]))
    layers = sum(map(is_product, region.rows))
    region.shrink(rewired, packing.sizes, sizes, ctx, shape_readers=shape_readers)
    ctx.count("layers packed", layers)


def _shape_readers_before(
    live: Value, later: Collection[Node], computed: Collection[Node]
) -> list[Node]:
    """The nodes by which a mask reads the shapes of tensors that will wait for it."""

    def is_reader(node: Node) -> bool:
        return reads_only_shape(node) and node.inputs[0].node in later

    before = ancestors([live.node], lambda node: () if is_reader(node) else node.producers)
    readers = list(filter(is_reader, before))
    is_apart = not any(node in computed for node in before if node in later)
    if not is_apart or not all(node.is_pure for node in ancestors(readers) if node in later):
        raise Declined("its mask is computed after the layers that it would decide about")
    return readers


def _require_same_inputs(live: Value, ends: Collection[Node], ctx: Context) -> None:
    """No output may come to need an input or an effect that only another one needed."""
    for node in ancestors([live.node]):
        if node.can_be_fed or (node in node.graph and ctx.has_effects(node)):
            after = ancestors([node], lambda n: (s for s in n.users if not s.can_be_fed))
            ctx.require(
                all(end in after for end in ends),
                f"the live positions depend on '{node.name}', which not every output needs",
            )
