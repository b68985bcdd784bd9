"""The commands that someone who has just inspected a model may want next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphrewrite.display import Advice
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import command_for
from graphrewrite.pipeline.dry_run import Forecast
from graphrewrite.views.summary import Summary
from graphrewrite.views.words import format_bytes

_MIN_WEIGHT_BYTES = 10**6
_MIN_WEIGHT_SHARE = 0.7


def advise(model: Model, summary: Summary, forecasts: Mapping[str, Forecast]) -> Iterator[Advice]:
    """The most urgent first."""

    def rewrite(passes: str) -> str:
        return command_for("rewrite", model, "OUT", f"--passes={passes}")

    if model.kind == "saved_model" and not model.signatures:
        yield Advice("It has no signature, so TF Serving cannot call it.", rewrite("add_signature"))
        return
    if not summary.entries:
        return
    if any(forecasts[name] is Forecast.CHANGE for name in ("inline_functions", "prune")):
        yield Advice(
            "It would load and answer faster without what only training needs.", rewrite("serve")
        )
    if (size := _compressible_bytes(summary)) >= _MIN_WEIGHT_BYTES and (
        size >= _MIN_WEIGHT_SHARE * sum(summary.file_bytes.values())
    ):
        yield Advice(
            f"Most of it is weights ({format_bytes(size)}), which would fit in about a quarter.",
            rewrite("serve,compress_weights"),
        )
    if not summary.unregistered_ops:
        yield Advice(
            "For ONNX Runtime, or with OUT.tflite for LiteRT:",
            command_for("convert", model, "OUT.onnx"),
        )


def _compressible_bytes(summary: Summary) -> int:
    """Weights that are stored in fewer bytes than they take in memory are compressed already."""
    is_compressed = (
        summary.file_bytes.get("checkpoint", summary.variable_bytes) < summary.variable_bytes
    )
    return 0 if is_compressed else summary.float32_bytes
