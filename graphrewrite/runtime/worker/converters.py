"""Runs the installed converters to hear what they refuse. For a worker, since they may crash."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker.sessions import Host

_MAX_REASON_LENGTH = 400


class ConverterInput(NamedTuple):
    """One signature of a SavedModel, or else a GraphDef file with its inputs and outputs."""

    path: str
    tags: Sequence[str] = ()
    signature: str | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class Refusal(NamedTuple):
    reason: str
    op: str = ""
    node: str = ""
    """As the converter names it, after its own inlining."""


def has_tf2onnx() -> bool:
    return importlib.util.find_spec("tf2onnx") is not None


def refusals_of_tf2onnx(host: Host, entry: ConverterInput) -> list[Refusal]:
    """tf2onnx logs what it cannot translate, and goes on to write an invalid model."""
    tf = tf_import.tensorflow()
    import onnx
    from tf2onnx import tf_loader, tfonnx

    failure = None
    with _errors_logged_by("tf2onnx") as records:
        try:
            graph_def, inputs, outputs, tables = _load_for_tf2onnx(tf_loader, entry)
            with tf.Graph().as_default() as graph:
                tf.import_graph_def(graph_def, name="")
                converted = tfonnx.process_tf_graph(
                    graph,
                    continue_on_error=True,
                    input_names=inputs,
                    output_names=outputs,
                    initialized_tables=tables,
                )
            onnx.checker.check_model(converted.make_model("check"))
        except Exception as error:  # It raises any type.
            failure = Refusal(f"tf2onnx fails: {_brief(error)}")
    refusals = [refusal for record in records if (refusal := _refusal_in(record))]
    return refusals or ([failure] if failure else [])


def _load_for_tf2onnx(loader: Any, entry: ConverterInput) -> tuple[Any, ...]:
    if entry.signature is None:
        return (*loader.from_graphdef(entry.path, list(entry.inputs), list(entry.outputs)), None)
    return loader.from_saved_model(
        *(entry.path, None, None, list(entry.tags), [entry.signature]),
        return_initialized_tables=True,
    )


def _refusal_in(record: logging.LogRecord) -> Refusal | None:
    match str(record.msg), record.args:
        case text, (str(node), str(op)) if "not supported" in text:
            return Refusal(f"tf2onnx cannot translate {op}", op, node)
        case text, (str(node), *_) if text.startswith("Failed to convert") and record.exc_info:
            return Refusal(f"tf2onnx fails on it: {_brief(record.exc_info[1])}", node=node)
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


def refusals_of_tflite(host: Host, entry: ConverterInput) -> list[Refusal]:
    """With built-in ops only, which is the converter's default."""
    try:
        _tflite_converter(entry).convert()
    except Exception as error:  # It raises any type.
        refusals = [_tflite_refusal(data) for data in getattr(error, "errors", ())]
        return refusals or [Refusal(f"the TFLite converter fails: {_brief(error)}")]
    return []


def _tflite_converter(entry: ConverterInput) -> Any:
    tf = tf_import.tensorflow()
    if entry.signature is None:
        inputs, outputs = (
            [name.removesuffix(":0") for name in names] for names in (entry.inputs, entry.outputs)
        )
        return tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(entry.path, inputs, outputs)
    return tf.lite.TFLiteConverter.from_saved_model(entry.path, [entry.signature], set(entry.tags))


def _tflite_refusal(data: Any) -> Refusal:
    op = data.operator.name.removeprefix("tf.")
    # The innermost call comes first, as `node@function`.
    steps = [call.name.partition("@")[0] for call in reversed(data.location.call)]
    node = "/".join(step for step in steps if step and not step.endswith(":"))
    if data.error_code in (data.ERROR_NEEDS_FLEX_OPS, data.ERROR_NEEDS_CUSTOM_OPS):
        return Refusal(f"TFLite has no built-in op for this {op}", op, node)
    return Refusal(f"the TFLite converter fails: {_brief(data.error_message)}", op, node)


def _brief(error: object) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_REASON_LENGTH] if lines else type(error).__name__
