"""Turns a profile into commands to try."""

import re
from collections.abc import Iterator, Sequence

from graphrewrite.display import Advice
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import command_for
from graphrewrite.measure.profile_results import Cost, Waste

# Grappler and oneDNN rename and fuse these, as in `_MklNativeFusedConv2D`.
_LINEAR_ALGEBRA = re.compile(r"MatMul|Conv|Einsum|LSTM|GRU")
_SERVE = "--passes=\"serve(device='CPU')\""
_MANY_KERNELS = 100
_SMALL_KERNEL_SECONDS = 1e-5  # Below this, starting a kernel costs about as much as its arithmetic.
_SLOW_SECONDS = 1e-3


def advise(model: Model, ops: Sequence[Cost], waste: Sequence[Waste]) -> Iterator[Advice]:
    total = sum(cost.seconds for cost in ops) or 1
    count = sum(cost.kernels for cost in ops)

    if waste:
        yield Advice(
            "The serve preset removes the wasted work.",
            command_for("rewrite", model, "OUT", _SERVE),
        )
    if count >= _MANY_KERNELS and total / count < _SMALL_KERNEL_SECONDS:
        yield Advice(
            "The model runs many small kernels, which XLA may compile into few.",
            command_for("tune", model, "OUT", "--allow_xla"),
        )
        yield Advice(
            "The cost of starting kernels is per call, so a larger batch spreads it.",
            command_for("profile", model, "--batch_size=256"),
        )
        return
    share = sum(cost.seconds for cost in ops if _LINEAR_ALGEBRA.search(cost.name)) / total
    if share >= 0.5 and total >= _SLOW_SECONDS:
        yield Advice(
            f"Matrix products and convolutions take {share:.0%} of the kernels' time. No rewrite "
            "removes them, but another runtime may have faster kernels.",
            command_for("convert", model, "OUT.onnx"),
        )
