from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from graphrewrite import Context, DType, EditError, Guarantee, Model, ModelPass, Node, Tensor
from graphrewrite.ir.core.module import scratch_of
from graphrewrite.ir.interprocedural.retype_values import convert_dtypes
from graphrewrite.ir.query.node_facts import registered_op
from graphrewrite.passes.precision._half_precision import choose_half_precision
from graphrewrite.passes.precision._keep import check_keep, kept_nodes
from graphrewrite.passes.precision._type_groups import TypeGroup, find_type_groups
from graphrewrite.passes.precision._weights import (
    blocks,
    count_variables,
    frozen_copy,
    is_worth_decoding,
    served_nodes,
)
from graphrewrite.transforms.freezing import freeze_variables
from graphrewrite.transforms.weight_storage import store_weights

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


@dataclass(frozen=True, kw_only=True)
class ConvertPrecision(ModelPass):
    """Changes the float type that the model computes in, through functions and loops.

    Going down, matrix products, convolutions and embedding lookups get 16 bits, with their weights.
    So do the additions, activations and rearrangements after them. Reductions, normalization,
    softmax and all other ops stay in float32, as does an op without a 16-bit CPU kernel. For
    float16, so does whatever could pass 65504 when inputs are in the hundreds, such as a square or
    a product of two unnormalized activations. That is an estimate: check the result with `verify`.
    An op also stays if it would notice the rounding of its constant, as `compress_weights` judges
    that, or if tiny weights show that its input is huge.

    Going up, all that is in float16 or bfloat16 becomes float32, and the casts go. Random ops and
    ops that read raw bytes keep their type.

    Inputs, outputs and the variables that the model writes keep their dtypes either way. The other
    variables are frozen and stored again, so the result is for inference only.

    Options:
        to: The type to compute in.
        keep: Ops such as 'Conv2D', and name scopes such as 'logits' or 'encoder/layer_0', that
            stay as they are.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    to: Literal["float16", "bfloat16", "float32"]
    keep: Sequence[str] = ()

    def run(self, model: Model, ctx: Context) -> None:
        check_keep(model, self.keep)
        to = DType[self.to.upper()]
        # A model in the other 16-bit type goes by way of float32.
        targets = dict.fromkeys([DType.FLOAT32, to])
        trial = frozen_copy(model)
        if not any(self._choose(trial, target, ctx) for target in targets):
            return
        variables = count_variables(model)
        freeze_variables(model, ctx)
        for target in targets:
            _convert(model, self._choose(model, target, ctx), target, ctx)
        if count_variables(model) < variables:
            store_weights(model, ctx)

    def _choose(self, model: Model, target: DType, ctx: Context) -> list[TypeGroup]:
        served, kept = served_nodes(model), kept_nodes(model, self.keep)
        groups = find_type_groups(model, lambda node: node in kept or node not in served)
        if target is not DType.FLOAT32:
            return choose_half_precision(groups, target, ctx)
        halves = [g for g in groups if g.dtype in _HALVES and str(g.dtype) != self.to]
        return _choose_full_precision(halves)


def _choose_full_precision(halves: list[TypeGroup]) -> list[TypeGroup]:
    chosen = {g: None for g in halves if not g.is_fixed and all(map(_takes_float32, g.nodes))}

    def is_in_vain(group: TypeGroup) -> bool:
        """Whether the group would only be cast back for all that reads it."""
        wanted = (r for r in group.readers if r in chosen or r.nodes[0].op == "Cast")
        is_source = group.nodes[0].op in ("Cast", "Const")
        return is_source and not any(wanted)

    return [group for group in chosen if not is_in_vain(group)]


def _takes_float32(node: Node) -> bool:
    if node.op == "Const":
        return is_worth_decoding(node.attrs["value"])
    op = registered_op(node)
    limits = [attr for attr in op.limited_attrs.values() if attr.type == "type"] if op else []
    return all(
        DType.FLOAT32 in attr.allowed_values.list.type
        for attr in limits
        if node.attrs.get(attr.name) in _HALVES
    )


def _convert(model: Model, groups: list[TypeGroup], to: DType, ctx: Context) -> None:
    nodes = dict.fromkeys(node for group in groups for node in group.nodes)
    converted: dict[Tensor, Tensor] = {}
    constants: dict[Node, Tensor] = {}
    for node in (node for node in nodes if node.op == "Const"):
        if (tensor := node.attrs["value"]) not in converted:
            converted[tensor] = _rounded(node, tensor, to, ctx)
        constants[node] = converted[tensor]
    casts = convert_dtypes(
        {value: to for group in groups for value in group.values},
        {use: to for group in groups for use in group.uses},
        constants,
    )
    for cast in casts:
        if cast.inputs[0].dtype is cast.outputs[0].dtype:
            cast.become("Identity", cast.inputs)
            with contextlib.suppress(EditError):  # It then stays an Identity.
                if not cast.is_pinned:
                    cast.graph.replace(cast, cast.inputs)
    if nodes:
        ctx.count(f"nodes converted to {to}", sum(node in node.graph for node in nodes))


def _rounded(node: Node, tensor: Tensor, to: DType, ctx: Context) -> Tensor:
    result = np.empty(tensor.size, to.numpy)
    position, peak, error = 0, 0.0, 0.0
    for block in map(np.ravel, blocks(tensor)):
        rounded = result[position : position + block.size]
        rounded[:], position = block, position + block.size
        finite = np.isfinite(block)
        peak = max(peak, np.abs(block[finite]).max(initial=0))
        error = max(
            error, np.abs(rounded[finite].astype(np.float32) - block[finite]).max(initial=0)
        )
    ctx.count("weight bytes before", tensor.nbytes)
    ctx.count("weight bytes after", result.nbytes)
    if error:
        ctx.record_error(node.name, float(error / peak))
    return scratch_of(ctx.model).hold(result.reshape(tensor.shape))
