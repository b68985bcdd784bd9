"""The commands that someone who has just inspected a model may want next."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping

from graphrewrite import ops
from graphrewrite.display import Advice, format_bytes
from graphrewrite.execution.xla_use import XLA_FLAG, serves_with_xla
from graphrewrite.ir.core.module import checkpoint_of, source_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.traces import traced_functions
from graphrewrite.ir.saved_model.init_op import implied_initializers
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.ir.serde.check_loading import check_loading, checkpoint_problems
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.loaders.loading import command_for
from graphrewrite.pipeline.dry_run import Forecast
from graphrewrite.runtime.schema import MAX_MESSAGE_BYTES
from graphrewrite.views.convertible_ops import CONVERTIBLE, PREPROCESSING
from graphrewrite.views.summary import Summary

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
    if not summary.entries or _lacks_weights(model, summary):
        return
    if "XlaCallModule" in summary.needed_ops:
        yield Advice(
            "It is a program from JAX. To serve it without XLA, and let other passes see inside:",
            rewrite("open_xla_modules,serve"),
        )
    elif serves_with_xla(model):
        yield Advice(
            f"It needs XLA, which TF Serving has only with {XLA_FLAG}. For the ways out:",
            command_for("check", model, "--target=serving"),
        )
    is_trained = any(forecasts[name] is Forecast.CHANGE for name in _SIGNS_OF_TRAINING)
    if is_trained and "XlaCallModule" not in summary.needed_ops:
        yield Advice("To load and answer faster:", rewrite("serve"))
    if (size := _compressible_bytes(summary)) >= _MIN_WEIGHT_BYTES and (
        size >= _MIN_WEIGHT_SHARE * sum(summary.file_bytes.values())
    ):
        yield Advice(
            f"Most of it is weights ({format_bytes(size)}), which would fit in about a quarter.",
            rewrite("serve,compress_weights"),
        )
    if (flags := _flags_to_convert(summary)) is not None:
        keys = list(model.signatures)
        if len(keys) > 1 and DEFAULT_SIGNATURE not in keys:
            flags.append(shlex.quote(f"--signature={keys[0]}"))
        fits_tflite = summary.variable_bytes + summary.constant_bytes < MAX_MESSAGE_BYTES
        yield Advice(
            f"For ONNX Runtime{', or with OUT.tflite for LiteRT' * fits_tflite}:",
            command_for("convert", model, "OUT.onnx", *flags),
        )


def _lacks_weights(model: Model, summary: Summary) -> bool:
    if model.kind == "saved_model" and source_of(model).file and checkpoint_problems(model):
        return True
    reads_variables = not ops.VARIABLES.isdisjoint(summary.needed_ops)
    return reads_variables and checkpoint_of(model).is_empty and not model.initializers


def _flags_to_convert(summary: Summary) -> list[str] | None:
    """None unless all ops are known to convert. Asking a converter takes as long as converting."""
    ports = [p for e in summary.entries.values() for p in (*e.inputs.values(), *e.outputs.values())]
    if not all(p.kind == "dense" and p.dtype and p.dtype.numpy is not None for p in ports):
        return None
    others = summary.needed_ops.keys() - CONVERTIBLE
    if "DeviceIndex" in summary.needed_ops:  # Such a choice folds away.
        others -= ops.CASES
    if not others:
        return []
    takes_text = any(
        p.dtype is DType.STRING for e in summary.entries.values() for p in e.inputs.values()
    )
    has_network = not ops.CONTRACTIONS.isdisjoint(summary.needed_ops)
    can_split = takes_text and has_network and all(map(PREPROCESSING.fullmatch, others))
    return ["--preprocessing=DIR"] if can_split else None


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
