"""The commands that someone who has just inspected a model may want next."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping

from graphrewrite.display import Advice
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.traces import traced_functions
from graphrewrite.ir.saved_model.init_op import implied_initializers
from graphrewrite.ir.serde.check_loading import check_loading
from graphrewrite.loaders.loading import command_for
from graphrewrite.pipeline.dry_run import Forecast
from graphrewrite.views.summary import Summary
from graphrewrite.views.words import format_bytes

# Passes of the serve preset that find nothing in its results.
_SIGNS_OF_TRAINING = ("prune", "fold_batch_norms", "fold_branches")
_MIN_WEIGHT_BYTES = 10**6
_MIN_WEIGHT_SHARE = 0.7


def advise(model: Model, summary: Summary, forecasts: Mapping[str, Forecast]) -> Iterator[Advice]:
    """The most urgent first."""

    def rewrite(passes: str) -> str:
        return command_for("rewrite", model, "OUT", f"--passes={_quoted(passes)}")

    if forecasts["repair_variables"] is not Forecast.NO_CHANGE and _needs_repair(model):
        yield Advice(
            "TF Serving and a Session cannot run it as it is.", rewrite("repair_variables")
        )
    if model.kind == "saved_model" and not model.signatures:
        if function := _function_to_expose(model):
            call = "add_signature" + f"(function={function!r})" * (function != "__call__")
            yield Advice("It has no signature, so TF Serving cannot call it.", rewrite(call))
        return
    if not summary.entries:
        return
    if any(forecasts[name] is Forecast.CHANGE for name in _SIGNS_OF_TRAINING):
        yield Advice("To load and answer faster:", rewrite("serve"))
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


def _needs_repair(model: Model) -> bool:
    kinds = {problem.kind for problem in check_loading(model)}
    return "unrestored_state" in kinds or (
        "uninitialized" in kinds and bool(implied_initializers(model))
    )


def _function_to_expose(model: Model) -> str | None:
    """`__call__`, or else the function nearest to the root."""
    names = [name for name, traces in traced_functions(model).items() if traces]
    return min(names, key=lambda name: (name != "__call__", name.count(".")), default=None)


def _quoted(text: str) -> str:
    """For a shell. Double quotes spare the single ones of pipeline text, where they are safe."""
    return f'"{text}"' if re.fullmatch(r"[\w.=]+\([\w.=']*\)", text) else shlex.quote(text)


def _compressible_bytes(summary: Summary) -> int:
    """Weights that are stored in fewer bytes than they take in memory are compressed already."""
    is_compressed = (
        summary.file_bytes.get("checkpoint", summary.variable_bytes) < summary.variable_bytes
    )
    return 0 if is_compressed else summary.float32_bytes
