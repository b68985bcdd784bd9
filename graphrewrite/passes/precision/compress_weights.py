from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from graphrewrite import (
    Context,
    DType,
    EditError,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Tensor,
    UsageError,
    ops,
)
from graphrewrite.ir.core.module import scratch_of
from graphrewrite.ir.types.tensors import stored_bytes
from graphrewrite.passes.precision._channels import ChannelAxis, channels_of, uses_of
from graphrewrite.passes.precision._encodings import Encoded, encode
from graphrewrite.passes.precision._expansion import Expander
from graphrewrite.passes.precision._keep import check_keep, kept_nodes
from graphrewrite.passes.precision._lookups import inline_lookups
from graphrewrite.passes.precision._weights import frozen_copy, served_nodes
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.freezing import freeze_variables
from graphrewrite.transforms.weight_readers import Need, needs_of
from graphrewrite.transforms.weight_storage import hoist_weights, store_weights

_PIECE_BYTES = 2**27  # A larger result is stored in pieces, so that it is never whole in memory.


@dataclass(frozen=True, kw_only=True)
class CompressWeights(ModelPass):
    """Stores the weights in 8 or 16 bits. The model still computes in its own type.

    A SavedModel expands each weight once, while it loads, so requests take as long as before. A
    table of 8 MiB or more from which rows are only gathered stays small in memory too, and the
    gathered rows are expanded. In any other kind of model, and inside TF1 control flow, a weight
    becomes a Cast and a Mul in the graph. Run `serve` first: it cannot fold into weights that are
    compressed.

    int8 has one scale for each output channel, or for each row of an embedding table, and leaves
    vectors such as biases alone. It rounds so that the errors within an output channel cancel. A
    tensor outside the range of float16 is scaled by a power of two. Where the input features or
    the columns of a table differ much in size, they get scales too.

    A tensor is skipped if its readers would notice the error: if a feature, channel or row would
    change by a tenth, or single elements too much for an op that adds, multiplies or compares them.
    So masks stay whole, as do weights behind a FakeQuant, ids, infinities and NaNs. int8 keeps the
    grid of a weight that has at most 256 values, or skips it.

    Variables that the model writes stay as they are. The others are frozen, so the result is for
    inference only. The report gives the bytes before and after, and each tensor's largest error
    relative to its largest element.

    Options:
        to: The type to store.
        min_bytes: Smaller tensors stay as they are.
        keep: Names of weights, as the report gives them, and ops or name scopes whose weights stay
            as they are. A fixed filter bank in front of an audio model often needs that.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    to: Literal["int8", "float16", "bfloat16"] = "int8"
    min_bytes: int = 4096
    keep: Sequence[str] = ()

    def run(self, model: Model, ctx: Context) -> None:
        if self.min_bytes < 0:
            raise UsageError(f"min_bytes must be at least 0, not {self.min_bytes}.")
        check_keep(model, self.keep)
        trial = frozen_copy(model)
        if not any(self._encoded_weights(trial, Expander(trial), ctx)):
            for variable in trial.graph.find(*ops.VARIABLES):
                ctx.skip(variable, "it cannot be frozen: it is written, or no checkpoint holds it")
            return
        freeze_variables(model, ctx)
        if model.kind == "saved_model":
            hoist_weights(model, ctx, min_bytes=self.min_bytes)
        inline_lookups(model)
        expander, counted = Expander(model), set()
        for weight, encoded in list(self._encoded_weights(model, expander, ctx)):
            if encoded not in counted:
                counted.add(encoded)
                ctx.count("weights compressed")
                ctx.count("weight bytes before", weight.attrs["value"].nbytes)
                ctx.count("weight bytes after", encoded.nbytes)
                ctx.record_error(weight.name, encoded.error)
            expander.replace(weight, encoded)
        expander.finish()
        remove_dead_code(model)
        store_weights(model, ctx)

    def _encoded_weights(
        self, model: Model, expander: Expander, ctx: Context
    ) -> Iterator[tuple[Node, Encoded]]:
        """Each weight that can be compressed, the smallest first."""
        to, done = DType[self.to.upper()], dict[Tensor, Encoded]()
        weights = [node for node in served_nodes(model) if self._is_weight(node, to)]
        if kept := kept_nodes(model, self.keep):
            users = {w: [w, *(node for node, _ in uses_of(w.outputs[0]))] for w in weights}
            weights = [weight for weight in weights if kept.isdisjoint(users[weight])]
        needs = collections.defaultdict[Tensor, Need](lambda: Need.NONE)
        tensors: dict[Node, Tensor] = {weight: weight.attrs["value"] for weight in weights}
        for weight, tensor in tensors.items():  # Consts of one tensor share its encoding.
            needs[tensor] |= needs_of(weight.outputs[0])
        for weight, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
            piece_bytes = _PIECE_BYTES if expander.can_expand_at_load(weight) else math.inf
            try:
                if tensor not in done:
                    last = ChannelAxis(len(tensor.shape) - 1)
                    channels = channels_of(weight) if to is DType.INT8 else last
                    scratch = scratch_of(model)
                    done[tensor] = encode(tensor, to, channels, needs[tensor], scratch, piece_bytes)
            except EditError as refusal:
                ctx.skip(weight, str(refusal))
            else:
                yield weight, done[tensor]

    def _is_weight(self, node: Node, to: DType) -> bool:
        tensor = node.outputs[0].constant if node.op == "Const" and not node.is_pinned else None
        if tensor is None or not tensor.dtype.is_floating or tensor.size < 2:
            return False
        assert to.numpy is not None
        size = stored_bytes(tensor)
        return size >= self.min_bytes and size > tensor.size * to.numpy.itemsize
