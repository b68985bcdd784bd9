"""What the ops that read a weight need of it, if it is to be rounded."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.ir.core.forwarding import forwarded_to
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

_CARRIERS = ops.MOVES | {"Cast", "Neg"}
_LOOKUPS = re.compile(r"Gather.*|SparseSegment.*")
# The errors of many elements average out in these. An XlaCallModule is a whole network.
_SUMS = re.compile(
    r".*(MatMul|Conv(?!ert)|LSTM|GRU|CudnnRNN).*|Einsum|XlaCallModule|XlaDot.*"
    r"|Sum|Mean|Square|L2Loss|EuclideanNorm"
)
_STEP_FUNCTIONS = re.compile(
    r".*(Quant|Bucketize|Bitcast|TopK|Unique).*|Floor.*|Ceil|Round|Rint|Sign|(Truncate)?Mod"
    r"|Arg(Min|Max)|(Lower|Upper)Bound|AsString|ApproximateEqual"
)
_TERMS = ops.SUMS | {"SquaredDifference"}
_FACTORS = frozenset({"Mul", "MulNoNan", "Div", "RealDiv", "DivNoNan"})


class Need(enum.Flag):
    """How accurate each single element must stay. A sum of products has no such need."""

    NONE = 0
    ABSOLUTE = enum.auto()  # It is added, so its size says nothing of what matters beside it.
    RELATIVE = enum.auto()  # It is a factor of its own, perhaps of a large input.
    EXACT = enum.auto()  # It is compared, or put on a grid.


def needs_of(weight: Value) -> Need:
    """Those of all that reads a weight."""
    needs = Need.NONE
    for node, slot, is_looked_up in final_readers(weight):
        need = _need(node, slot)
        if is_looked_up:  # A row is judged as a slice, but that of a vector is one element.
            need = need | Need.RELATIVE if weight.shape.rank == 1 else need & ~Need.RELATIVE
        needs |= need
    return needs


def final_readers(start: Value) -> Iterator[tuple[Node, int, bool]]:
    """The inputs that compute with a value, behind calls, loops, rearrangements and lookups.

    Each comes with whether a lookup lies on the way to it.
    """
    pending = [(start, False)]
    seen = set(pending)
    for value, is_looked_up in pending:
        for node, slot in value.uses:
            is_lookup = slot == 0 and bool(_LOOKUPS.fullmatch(node.op))
            following = list(node.outputs if is_lookup else _carried_to(node, slot))
            if is_lookup or not following:
                yield node, slot, is_looked_up or is_lookup
            new = {(each, is_looked_up or is_lookup) for each in following} - seen
            pending += new
            seen |= new


def output_channel_axis(node: Node, slot: int) -> int | None:
    """The axis of a matrix or filter, from the end, that the result's channels come from."""
    if node.op in ops.MATMULS:
        flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        return -1 if bool(node.attrs.get(flags[slot == 1])) != (slot == 1) else -2
    if node.op in ops.CONVOLUTIONS and slot == 1:
        return -2 if node.op in {*ops.TRANSPOSED_CONVOLUTIONS, "DepthwiseConv2dNative"} else -1
    return None


def _carried_to(node: Node, slot: int) -> Iterator[Value]:
    """The values that hold the elements of an input, perhaps scaled by a constant."""
    if (forwarded := forwarded_to(node, slot)) is not None:
        yield from forwarded
    elif node.op.startswith(("TensorList", "TensorArray")):
        yield from (v for v in node.outputs if v.dtype and not v.dtype.is_integer)
    elif node.op in _CARRIERS or _is_scaling(node, slot):
        yield from (v for v in node.outputs if v.dtype and v.dtype.is_floating)


def _is_scaling(node: Node, slot: int) -> bool:
    is_factor = node.op == "Mul" or (node.op in _FACTORS and slot == 0)
    return is_factor and len(node.inputs) == 2 and node.inputs[1 - slot].constant is not None


def _need(node: Node, slot: int) -> Need:
    op = node.op
    if op == "Cast" or op in ops.COMPARISONS or _STEP_FUNCTIONS.fullmatch(op):
        return Need.EXACT
    is_unread = op in ops.SHAPE_ONLY_READERS or op.startswith(("TensorList", "TensorArray"))
    if is_unread or op == ops.RESULT or _SUMS.fullmatch(op) or _LOOKUPS.fullmatch(op):
        return Need.NONE
    if op in ops.FUSED_BATCH_NORMS:
        return Need.RELATIVE if slot in (1, 4) else Need.ABSOLUTE  # The scale and the variance.
    if op in _TERMS:
        return Need.ABSOLUTE
    return Need.RELATIVE if op in _FACTORS else Need.ABSOLUTE | Need.RELATIVE
