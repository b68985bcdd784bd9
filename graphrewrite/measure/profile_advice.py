"""Turns a profile into commands to try."""

import re
from collections.abc import Iterator, Sequence

from graphrewrite import ops
from graphrewrite.display import Advice
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.ir.types import attr_names
from graphrewrite.loaders.loading import command_for
from graphrewrite.measure.profile_results import Cost

# Grappler and oneDNN rename and fuse these, as in `_MklNativeFusedConv2D`.
_LINEAR_ALGEBRA = re.compile(r"MatMul|Conv|Einsum|LSTM|GRU")
_SERVE = "--passes=\"serve(device='CPU')\""
_MANY_KERNELS = 100
_SMALL_KERNEL_SECONDS = 1e-5  # Below this, starting a kernel costs about as much as its arithmetic.
_MANY_LOOKUPS = 8
_SLOW_SECONDS = 1e-3


def advise(model: Model, scope: Scope, ops: Sequence[Cost]) -> Iterator[Advice]:
    total = sum(cost.seconds for cost in ops) or 1
    kernels = {cost.name: cost.kernels for cost in ops}
    count = sum(kernels.values())

    if gains := list(_gains_from_serve(scope, kernels)):
        yield Advice(
            f"The serve preset {' and '.join(gains)}.", command_for("rewrite", model, "OUT", _SERVE)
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


def _gains_from_serve(scope: Scope, kernels: dict[str, int]) -> Iterator[str]:
    calls = scope.find(*ops.PARTITIONED_CALLS)
    # An export nests its calls. What serve writes has one for each signature.
    is_export = any(
        call.graph is not scope.model.graph
        and not (call.attrs.get("executor_type") or call.attrs.get(attr_names.MUST_COMPILE))
        for call in calls
    )
    if is_export and "TensorListGetItem" in kernels:
        yield "fuses the loops of recurrent layers"
    if "SparseFillEmptyRows" in kernels or (
        is_export and kernels.get("ResourceGather", 0) >= _MANY_LOOKUPS
    ):
        yield "merges embedding lookups"
    if is_export and scope.find("Einsum"):
        yield "turns Einsum into matrix products"
    if is_export or scope.find(*ops.BATCH_NORMS):
        yield "folds what depends only on the weights"
