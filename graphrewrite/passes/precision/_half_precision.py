"""Chooses the float32 tensors that go to a 16-bit type.

Matrix products, convolutions and lookups in a table of weights start to compute in 16 bits. Ops
that move data, and arithmetic that rounding does little harm to, follow while all their inputs do.
Everything else stays in float32, and so does what follows it, until the next product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from graphrewrite import Call, Context, DType, Node, ancestors, ops
from graphrewrite.passes.precision._channels import uses_of
from graphrewrite.passes.precision._encodings import slice_peaks
from graphrewrite.passes.precision._magnitudes import find_overflows
from graphrewrite.passes.precision._type_groups import TypeGroup, only_forwards
from graphrewrite.passes.precision._weights import blocks, is_worth_decoding, normal_range
from graphrewrite.runtime import kernels
from graphrewrite.transforms.rounding_error import RoundingError
from graphrewrite.transforms.weight_readers import needs_of, output_channel_axis

_MOVES = ops.MOVES | ops.SHAPE_ONLY_READERS
_SAFE_ARITHMETIC = frozenset(
    {"Sub", "Mul", "Neg", "Abs", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh"}
    | {"Erf", "Erfc", "MaxPool"}
    | ops.ADDS
    | ops.BIAS_ADDS
)


def choose_half_precision(groups: Sequence[TypeGroup], to: DType, ctx: Context) -> list[TypeGroup]:
    """The groups to convert, in the order given."""
    nodes = {group: group.nodes for group in groups}
    allowed = _allowed(nodes, to, ctx)
    moving = {g for g in allowed if _only_move(nodes[g])}
    following = moving | {g for g in allowed if _is_safe_arithmetic(nodes[g][0])}
    # Constants, and what merely rearranges them, can take the type that their readers want.
    constant = moving | {g for g in allowed if nodes[g][0].op == "Const"}
    constant -= _spread(set(groups) - constant, lambda g: g.readers, constant)
    starting = {g for g in allowed if nodes[g][0].op in ops.CONTRACTIONS}
    starting |= {g for g in constant if _is_embedding_lookup(nodes[g][0])}
    constant -= _spread(starting, lambda g: g.readers, constant)

    following -= constant | starting
    half = _spread(starting, lambda g: g.readers, following)
    half -= _spread(set(groups) - half - constant, lambda g: g.readers, following)

    def neighbours(group: TypeGroup) -> list[TypeGroup]:
        return [*group.sources, *group.readers]

    wanted = [g for g in constant if any(reader in half for reader in g.readers)]
    refused = [g for g in constant if any(r not in half and r not in constant for r in g.readers)]
    half |= _spread(wanted, neighbours, constant) - _spread(refused, lambda g: g.sources, constant)
    return [group for group in groups if group in half]


def _allowed(nodes: Mapping[TypeGroup, list[Node]], to: DType, ctx: Context) -> set[TypeGroup]:
    """The float32 groups whose values `to` can hold, and whose ops have kernels for it."""
    peaks = {g: _peak(own[0]) for g, own in nodes.items() if own[0].op == "Const"}
    unfit = _spread(
        (g for g, peak in peaks.items() if peak and not _fits(nodes[g][0], peak, to)),
        lambda group: group.readers,
        {group for group, own in nodes.items() if _only_move(own)},
    )
    overflows = find_overflows(list(nodes), peaks) if to is DType.FLOAT16 else set()
    allowed = set()
    for group, own in nodes.items():
        if group.dtype is not DType.FLOAT32 or group.is_fixed:
            continue
        if not unfit.isdisjoint((group, *group.sources)):
            reason = f"it reads a constant that {to} cannot hold well enough"
        elif group in overflows:
            reason = f"its values may be too large for {to}"
        elif not all(_has_kernel(node, to) for node in own):
            reason = f"TensorFlow has no {to} kernel for it on the CPU"
        else:
            allowed.add(group)
            continue
        if own[0].op in ops.CONTRACTIONS:
            ctx.skip(own[0], reason)
    return allowed


def _only_move(nodes: Iterable[Node]) -> bool:
    return all(node.op in _MOVES or only_forwards(node) for node in nodes)


def _spread(
    seeds: Iterable[TypeGroup],
    step: Callable[[TypeGroup], Iterable[TypeGroup]],
    within: set[TypeGroup],
) -> set[TypeGroup]:
    """`seeds`, and all the groups of `within` that steps through such groups lead to."""
    return set(ancestors(seeds, lambda group: within.intersection(step(group))))


def _is_safe_arithmetic(node: Node) -> bool:
    return node.op in _SAFE_ARITHMETIC or (node.op == "RealDiv" and bool(node.inputs[1].constant))


def _is_embedding_lookup(node: Node) -> bool:
    # A vector may well hold ids or boundaries. A table behind an argument has a recorded shape.
    if node.op not in ops.GATHERS or node.inputs[1].constant:
        return False
    return (node.inputs[0].source.shape.rank or 0) >= 2


def _peak(constant: Node) -> float:
    """The largest finite magnitude among the elements."""
    tensor = constant.attrs["value"]
    if not is_worth_decoding(tensor):
        return math.inf
    return max(float(np.abs(b).max(where=np.isfinite(b), initial=0)) for b in blocks(tensor))


def _fits(constant: Node, peak: float, to: DType) -> bool:
    lowest, highest = normal_range(to)
    if not lowest <= peak <= highest:
        return False
    error = RoundingError(needs_of(constant.outputs[0]))
    for block in blocks(constant.attrs["value"]):
        error.add(block, block.astype(to.numpy))
    return not error.objection() and not _weighs_huge_features(constant, lowest)


def _weighs_huge_features(constant: Node, lowest: float) -> bool:
    """Weights under the normal range of a type suggest an input above it."""
    for node, slot in uses_of(constant.outputs[0]):
        axis = output_channel_axis(node, slot)
        if axis and node.op in ops.MATMULS and len(constant.attrs["value"].shape) == 2:
            peaks = slice_peaks(constant.attrs["value"], axis=1 - axis % 2)
            if ((peaks > 0) & (peaks < 4 * lowest)).any():
                return True
    return False


def _has_kernel(node: Node, to: DType) -> bool:
    """Whether the CPU can run a node with `to` in place of float32."""
    if node not in node.graph or Call.of(node):
        return True
    for kernel in kernels.kernels_for(node.op, "CPU"):
        dtypes = {name: node.attrs.get(name) for name in kernel.dtypes}
        converted = {name: [to if old is DType.FLOAT32 else old] for name, old in dtypes.items()}
        if not kernel.label and kernel.accepts(converted):
            return True
    return False
