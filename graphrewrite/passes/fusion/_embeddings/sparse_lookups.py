"""Recognizes `safe_embedding_lookup_sparse`, as TensorFlow 1 and 2 spell it.

It drops negative ids, and with some combiners the weights that are not positive. It then puts a
default id into each empty row, reduces the rows of the table, and zeroes the rows that were empty.
"""

from __future__ import annotations

from typing import NamedTuple

from graphrewrite import Builder, Context, Declined, DType, Node, Value, ancestors
from graphrewrite.passes.fusion._embeddings.ids import Terms
from graphrewrite.passes.fusion._embeddings.matching import readers, require_local, view
from graphrewrite.passes.fusion._embeddings.segment_reductions import COMBINERS, SparseLookup
from graphrewrite.passes.fusion._embeddings.sparse_inputs import (
    SparseRows,
    has_one_value_per_index,
    mask_behind,
    ordered_rows,
)
from graphrewrite.passes.fusion._embeddings.tables import ids_behind

REDUCTIONS = ("SegmentSum", *(f"SparseSegment{combiner}" for combiner in COMBINERS))


class _Reduction(NamedTuple):
    """From the rows `table[positions]`, which `reader` reads, to one row for each segment."""

    result: Node
    combiner: str
    reader: Node
    table: Value
    positions: Value
    weights: Value | None = None


class _Entries(NamedTuple):
    indices: Value
    ids: Value
    weights: Value | None


def match_sparse_lookup(node: Node, terms: Terms, ctx: Context) -> SparseLookup | None:
    """The lookup around one of `REDUCTIONS`, or None if the node is no candidate.

    It may add nodes for the lookup, so rewrite what it returns.
    """
    fill = _fill_behind(node.inputs[-1])
    if fill is None or node.can_be_fed:
        return None
    reduction = _weighted(node, fill, ctx) if node.op == "SegmentSum" else _unweighted(node)
    if reduction is None:
        return None
    ctx.require(ctx.shape(reduction.table).rank == 2, "its table is not known to be a matrix")
    is_matrix = ctx.shape(fill.inputs[2]).dims == (2,)
    ctx.require(is_matrix, "its ids are not known to be a sparse matrix")
    require_local([reduction.result], ctx)
    select = _zeroing_select(reduction.result, fill, ctx)
    result = select or reduction.result
    table, table_reader, unique = _table(reduction, fill, result, ctx)

    indices, ids, shape, default_id = view(fill.outputs[0])[1]
    filled_weights = reduction.weights
    weights = filled_weights and view(filled_weights)[1][1]
    entries, drops_weights = _before_pruning(_Entries(indices, ids, weights), terms, ctx)
    pairing = None
    is_valid = isinstance(default_id.literal, int) and default_id.literal >= 0
    ctx.require(is_valid, "its default id is negative or not a constant")
    if select is None:  # Empty rows do get the default id's embedding.
        entries = _Entries(fill.outputs[0], fill.outputs[1], filled_weights)
        rows, drops_ids, drops_weights = SparseRows(entries.indices, shape), False, False
    elif unpaired := _before_pairing(entries, shape, terms, ctx):
        entries, rows, pairing = unpaired
        drops_ids = terms.of(entries.ids).may_be_negative
    elif found := _known_rows(entries, shape, terms, ctx):
        rows, drops_ids = found, not weights and terms.of(entries.ids).may_be_negative
    else:
        entries = _sorted(entries, shape, Builder(result))
        rows, drops_ids = SparseRows(entries.indices, shape), True

    # In half precision, a sum that is divided afterwards could overflow.
    is_wide = table.dtype in (DType.FLOAT32, DType.FLOAT64)
    divides_by_zero = reduction.result.op in ("RealDiv", "Div")
    return SparseLookup(
        result=result,
        ids=terms.of(entries.ids),
        kind=(weights is None, pairing is None, divides_by_zero, is_wide or reduction.combiner),
        kernel_count=3 + 5 * (drops_ids or drops_weights) + 4 * bool(weights) + 5 * bool(pairing),
        table=table,
        table_reader=table_reader,
        rows=rows,
        combiner=reduction.combiner,
        weights=entries.weights,
        pairing=pairing,
        drops_ids=drops_ids,
        drops_weights=drops_weights,
        divides_by_zero=divides_by_zero,
        unique=unique,
    )


def _fill_behind(segments: Value) -> Node | None:
    """The SparseFillEmptyRows of which `segments` is `indices[:, 0]`."""
    if view(segments)[0] == "Cast":
        [segments] = view(segments)[1]
    match view(segments):
        case "StridedSlice", [indices, *slicing] if view(indices)[0] == "SparseFillEmptyRows":
            attrs = segments.source.node.attrs
            kinds = ("begin", "end", "shrink_axis", "ellipsis", "new_axis")
            is_first_column = [attrs[f"{kind}_mask"] for kind in kinds] == [1, 1, 2, 0, 0]
            if is_first_column and [x.literal for x in slicing] == [(0, 0), (0, 1), (1, 1)]:
                return indices.node
    return None


def _unweighted(node: Node) -> _Reduction:
    table, positions, _ = node.inputs
    return _Reduction(node, node.op.removeprefix("SparseSegment"), node, table, positions.source)


def _weighted(node: Node, fill: Node, ctx: Context) -> _Reduction | None:
    """Matches `segment_sum(rows * weights)` and its division. A sum of weights is no candidate."""
    match view(node.inputs[0]):
        case "Mul", [rows, column] if rows is not column:
            pass
        case _:
            return None
    match view(rows), view(column):
        case ("Gather", [table, positions]), ("Reshape" | "ExpandDims", [weights, _]) if view(
            weights
        )[0] == "SparseFillEmptyRows:1" and (ctx.shape(column).dims or ())[1:] == (1,):
            pass
        case _:
            raise Declined("it does not multiply gathered rows by sparse weights of their type")
    is_paired = all(weights.node.inputs[i].source is fill.inputs[i].source for i in (0, 2))
    ctx.require(is_paired, "its ids and weights have different indices")
    for reader in readers(node.outputs[0]):
        match view(reader.outputs[0]) if reader.op in ("DivNoNan", "RealDiv", "Div") else None:
            case _, [total, divisor] if total.node is node:
                if combiner := _combiner_of(divisor, column, fill):
                    return _Reduction(reader, combiner, rows.node, table, positions, weights)
    return _Reduction(node, "Sum", rows.node, table, positions, weights)


def _combiner_of(divisor: Value, weights: Value, fill: Node) -> str | None:
    def summand(total: Value) -> Value | None:
        op, operands = view(total)
        return operands[0] if op == "SegmentSum" and _fill_behind(operands[1]) is fill else None

    if summand(divisor) is weights:
        return "Mean"
    squares = summand(view(divisor)[1][0]) if view(divisor)[0] == "Sqrt" else None
    match view(squares) if squares else None:
        case "Pow", [base, exponent] if base is weights and exponent.literal == 2:
            return "SqrtN"
        case "Square" | "Mul", factors if set(factors) == {weights}:
            return "SqrtN"
    return None


def _zeroing_select(reduced: Node, fill: Node, ctx: Context) -> Node | None:
    """The Select that puts zeros into the rows which were empty."""
    [value] = reduced.outputs
    for node in readers(value):
        match view(node.outputs[0]) if node.op in ("Select", "SelectV2") else None:
            case "Select", [is_empty, zeros, same] if same is value and _is_zeros(zeros, value):
                widths = {(ctx.shape(v).dims or ())[1:] for v in (value, *node.outputs)}
                if len(widths) == 1 and _is_each_row(is_empty, fill.outputs[2], ctx):
                    return node
    return None


def _is_zeros(zeros: Value, like: Value) -> bool:
    match view(zeros):
        case "ZerosLike", [x]:
            return x is like
        case "Fill", [shape, element]:
            return view(shape) == ("Shape", [like]) and element.literal == 0
    return bool(zeros.literal == 0)


def _is_each_row(flags: Value, flag_of_row: Value, ctx: Context) -> bool:
    match view(flags):
        case "Tile", [column, repeats] if (ctx.elements(repeats) or ())[:1] == (1,):
            flags = column
    match view(flags):
        case "Reshape" | "ExpandDims", [vector, _] if vector is flag_of_row:
            return (ctx.shape(flags).dims or ())[1:] == (1,)
    return False


def _table(
    reduction: _Reduction, fill: Node, result: Node, ctx: Context
) -> tuple[Value, Node | None, Node | None]:
    """The table, the node that reads it, and the Unique if the table is computed from its ids."""
    rows, positions, ids = reduction.table, reduction.positions, fill.outputs[1]
    if positions is ids:
        return rows.source if rows.constant else rows, reduction.reader, None
    unique = positions.node
    is_plain = view(positions) == ("Unique:1", [ids]) and ids_behind(rows, ctx) is unique.outputs[0]
    ctx.require(is_plain, "its rows are not simply those of its ids")
    match view(rows):
        case "Gather", [table, _] if table.constant and ctx.is_local(table.node):
            return table, rows.source.node, None

    def users(node: Node) -> tuple[Node, ...]:
        waiting = node.control_consumers if node.is_pure else ()
        return () if node is result else (*node.consumers, *waiting)

    # The rows will be computed for other ids, so nothing else may depend on them.
    for node in ancestors([unique], users):
        is_inner = node is result or bool(users(node) and not node.named_by)
        ctx.require(is_inner, f"'{node.name}' also depends on its rows")
    return rows, None, unique


def _before_pruning(entries: _Entries, terms: Terms, ctx: Context) -> tuple[_Entries, bool]:
    """Goes up past the pruning of weights, or of ids without weights. Tells if it drops weights."""
    drops_weights = False
    mask, before = _retained(entries, ctx)
    if mask and before.weights and _compares(mask, "Greater", before.weights):
        earlier_mask, earlier = _retained(before, ctx)
        if earlier_mask:
            entries, mask, before, drops_weights = before, earlier_mask, earlier, True
    if mask and not entries.weights and _compares(mask, "GreaterEqual", before.ids):
        return before, False
    conditions = (view(mask)[1] if view(mask)[0] == "LogicalAnd" else [mask]) if mask else []
    is_pruned = any(_compares(condition, "GreaterEqual", before.ids) for condition in conditions)
    is_safe = is_pruned or not terms.of(entries.ids).may_be_negative
    ctx.require(is_safe, "it does not drop negative ids")
    return entries, drops_weights


def _before_pairing(
    entries: _Entries, shape: Value, terms: Terms, ctx: Context
) -> tuple[_Entries, SparseRows, Value] | None:
    """Goes up past the pruning of ids by the mask `(ids >= 0) & ones_like(weights)`."""
    mask, before = _retained(entries, ctx)
    match view(mask) if mask and before.weights else None:
        case "LogicalAnd", [is_valid, ones] if _compares(is_valid, "GreaterEqual", before.ids):
            op, operands = view(ones)
        case _:
            return None
    if op != "Fill" or view(operands[0]) != ("Shape", [before.weights]) or not operands[1].literal:
        return None
    rows = _known_rows(before._replace(weights=None), shape, terms, ctx)
    return (before, rows, mask) if mask and rows and ctx.shape(ones).rank == 1 else None


def _retained(entries: _Entries, ctx: Context) -> tuple[Value | None, _Entries]:
    """Matches `sparse_retain`, and returns the mask and the entries before it."""
    views = [view(value) for value in entries if value]
    if any(op != "Gather" for op, _ in views) or len({at for _, (_, at) in views}) > 1:
        return None, entries
    indices, ids, *weights = (operands[0] for _, operands in views)
    return mask_behind(views[0][1][1], ctx), _Entries(indices, ids, next(iter(weights), None))


def _compares(mask: Value, op: str, value: Value) -> bool:
    """Whether `mask` is `op(value, 0)`."""
    found, operands = view(mask)
    return found == op and operands[0] is value and operands[1].literal == 0


def _known_rows(entries: _Entries, shape: Value, terms: Terms, ctx: Context) -> SparseRows | None:
    indices, *vectors = filter(None, entries)
    are_aligned = all(has_one_value_per_index(indices, vector, terms) for vector in vectors)
    return ordered_rows(indices, shape, terms, ctx) if are_aligned else None


def _sorted(entries: _Entries, shape: Value, b: Builder) -> _Entries:
    """A caller's indices may come in any order. This op sorts and checks them, as it did before.

    It fills empty rows with a negative id, which is dropped later.
    """
    indices, ids, *_ = b.SparseFillEmptyRows(entries.indices, entries.ids, shape, -1)
    if entries.weights is None:
        return _Entries(indices, ids, None)
    weights = b.SparseFillEmptyRows(entries.indices, entries.weights, shape, 1)[1]
    return _Entries(indices, ids, weights)
