"""Runs tf2onnx and the TFLite converter. This code runs in a worker, since they may crash."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker import onnx_fixes
from graphrewrite.runtime.worker.sessions import Host

_MAX_REASON_LENGTH = 400


class ConverterInput(NamedTuple):
    """One signature of a SavedModel with its input keys, or a GraphDef file with its tensors."""

    path: str
    tags: Sequence[str] = ()
    signature: str | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class Refusal(NamedTuple):
    """Why a converter does not take a model."""

    reason: str
    op: str = ""
    node: str = ""
    """As the converter names it, after its own inlining."""


def convert_to_onnx(host: Host, entry: ConverterInput, output: str) -> list[Refusal]:
    """Writes `output`, with a signature's keys as its names, or else says why not."""
    import onnx

    failure = None
    # tf2onnx logs what it cannot translate, and goes on to build an invalid model.
    with _errors_logged_by("tf2onnx") as records:
        try:
            onnx.save(_onnx_model(entry), output)
            onnx.checker.check_model(output)
        except Exception as error:  # It raises any type.
            failure = Refusal(f"tf2onnx fails: {brief(error)}")
    refusals = [refusal for record in records if (refusal := _refusal_in(record))]
    return refusals or ([failure] if failure else [])


def _onnx_model(entry: ConverterInput) -> Any:
    tf = tf_import.tensorflow()
    from tf2onnx import optimizer, tf_loader, tfonnx

    tables = keys = None
    if entry.signature is None:
        graph_def, inputs, outputs = tf_loader.from_graphdef(
            entry.path, list(entry.inputs), list(entry.outputs)
        )
    else:
        graph_def, inputs, outputs, tables, keys = tf_loader.from_saved_model(
            *(entry.path, None, None, list(entry.tags), [entry.signature]),
            return_initialized_tables=True,
            return_tensors_to_rename=True,
        )
        # It names an input as the Python parameter that TensorFlow makes of the key.
        by_parameter = {_loosely(key): key for key in entry.inputs}
        keys |= {t: by_parameter.get(_loosely(keys[t]), keys[t]) for t in inputs if t in keys}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        converted = tfonnx.process_tf_graph(
            graph,
            continue_on_error=True,
            input_names=inputs,
            output_names=outputs,
            initialized_tables=tables,
            tensors_to_rename=keys,
            custom_rewriter=onnx_fixes.REWRITERS,
        )
        return optimizer.optimize_graph(converted).make_model("converted by tf2onnx")


def _loosely(name: str) -> str:
    return re.sub(r"\W", "_", name).lower().removeprefix("arg_")


def _refusal_in(record: logging.LogRecord) -> Refusal | None:
    match str(record.msg), record.args:
        case text, (str(node), str(op)) if "not supported" in text:
            return Refusal(f"tf2onnx cannot translate {op}", op, node)
        case text, (str(node), *_) if text.startswith("Failed to convert") and record.exc_info:
            return Refusal(f"tf2onnx fails on it: {brief(record.exc_info[1])}", node=node)
    return None


@contextlib.contextmanager
def _errors_logged_by(name: str) -> Iterator[list[logging.LogRecord]]:
    records: list[logging.LogRecord] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            records.append(record)

    logger, recorder = logging.getLogger(name), Recorder(logging.ERROR)
    logger.addHandler(recorder)
    try:
        yield records
    finally:
        logger.removeHandler(recorder)


def convert_to_tflite(host: Host, entry: ConverterInput, output: str) -> list[Refusal]:
    """Writes `output`, with built-in ops only, or else says why not. It needs a signature."""
    converter = tf_import.tensorflow().lite.TFLiteConverter
    try:
        content = converter.from_saved_model(
            entry.path, [entry.signature], set(entry.tags)
        ).convert()
    except Exception as error:  # It raises any type.
        refusals = [_tflite_refusal(data) for data in getattr(error, "errors", ())]
        return refusals or [Refusal(f"the TFLite converter fails: {brief(error)}")]
    Path(output).write_bytes(content)
    return []


def _tflite_refusal(data: Any) -> Refusal:
    op = data.operator.name.removeprefix("tf.")
    # The innermost call comes first, as `node@function`.
    steps = [call.name.partition("@")[0] for call in reversed(data.location.call)]
    node = "/".join(step for step in steps if step and not step.endswith(":"))
    if data.error_code in (data.ERROR_NEEDS_FLEX_OPS, data.ERROR_NEEDS_CUSTOM_OPS):
        return Refusal(f"TFLite has no built-in op for this {op}", op, node)
    return Refusal(f"the TFLite converter fails: {brief(data.error_message)}", op, node)


def brief(error: object) -> str:
    """The first line of an error."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_REASON_LENGTH] if lines else type(error).__name__
