"""Runs tf2onnx and the TFLite converter. This code runs in a worker, since they may crash."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.worker import onnx_files, onnx_fixes
from graphrewrite.runtime.worker.onnx_files import OnnxOptions
from graphrewrite.runtime.worker.onnx_markers import expand_markers
from graphrewrite.runtime.worker.sessions import Host

LOWEST_DEFAULT_OPSET = 17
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
    lacks_op: bool = False


def convert_to_onnx(
    host: Host, entry: ConverterInput, output: str, options: OnnxOptions | None = None
) -> list[Refusal]:
    """Writes `output`, with a signature's keys as its names, or else says why not."""
    options, failure = options or OnnxOptions(), None
    # To survive a failing optimizer, tf2onnx copies the graph for each, which takes most of its
    # time. So that is left for a second try.
    for copies_graph in (False, True):
        # It logs what it cannot translate, and goes on to build an invalid model.
        with _errors_logged_by("tf2onnx") as records:
            try:
                model, opset = _onnx_model(entry, options, copies_graph=copies_graph)
                onnx_files.write(model, opset, options, output)
                failure = None
            except Exception as error:  # It raises any type.
                failure = Refusal(f"tf2onnx fails: {brief(error)}")
        refusals = [refusal for record in records if (refusal := _refusal_in(record))]
        if refusals or not failure:
            return refusals
    return [failure] if failure else []


def _onnx_model(
    entry: ConverterInput, options: OnnxOptions, *, copies_graph: bool
) -> tuple[Any, int]:
    """tf2onnx's result, and the opset that the file is to declare."""
    tf = tf_import.tensorflow()
    from tf2onnx import constants, convert, optimizer, tf_loader, tfonnx, utils

    utils.INTERNAL_NAME = 1  # It numbers new nodes, by whose names a configuration keeps layers.
    if entry.signature is None:
        graph_def = schema.GraphDef.FromString(Path(entry.path).read_bytes())
        inputs, outputs, keys = list(entry.inputs), list(entry.outputs), dict(options.names)
        tables = None
        if not inputs:
            graph_def, *_ = tf_loader.from_graphdef(entry.path, inputs, outputs)
    else:
        graph_def, inputs, outputs, tables, keys = tf_loader.from_saved_model(
            *(entry.path, None, None, list(entry.tags), [entry.signature]),
            return_initialized_tables=True,
            return_tensors_to_rename=True,
        )
        # It names an input as the Python parameter that TensorFlow makes of the key.
        by_parameter = {_loosely(key): key for key in entry.inputs}
        keys |= {t: by_parameter.get(_loosely(keys[t]), keys[t]) for t in inputs if t in keys}
    opset = options.opset or _lowest_opset(graph_def)
    arguments = {
        "input_names": inputs,
        "output_names": outputs,
        "tensors_to_rename": keys,
        "opset": min(opset, max(constants.OPSET_TO_IR_VERSION)),
        "custom_rewriter": [lambda g, _: expand_markers(g, opset), *onnx_fixes.REWRITERS],
    }
    if entry.signature is None and inputs:
        os.environ.pop(constants.ENV_TF2ONNX_CATCH_ERRORS, None)
        if not copies_graph:
            os.environ[constants.ENV_TF2ONNX_CATCH_ERRORS] = "FALSE"
        return convert.from_graph_def(graph_def, **arguments)[0], opset
    # No function of `tf2onnx.convert` takes the contents of tables, or a graph without inputs.
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        converted = tfonnx.process_tf_graph(
            graph, continue_on_error=True, initialized_tables=tables, **arguments
        )
        optimized = optimizer.optimize_graph(converted, catch_errors=copies_graph)
        return optimized.make_model("converted by tf2onnx"), opset


def _lowest_opset(graph_def: Any) -> int:
    """The first from `LOWEST_DEFAULT_OPSET` on in which tf2onnx translates most of the ops."""
    from tf2onnx import constants, handler

    bodies = (function.node_def for function in graph_def.library.function)
    used = {node.op for nodes in (graph_def.node, *bodies) for node in nodes}
    opsets = range(LOWEST_DEFAULT_OPSET, max(constants.OPSET_TO_IR_VERSION) + 1)
    return min(opsets, key=lambda n: len(used - handler.tf_op.create_mapping(n, []).keys()))


def _loosely(name: str) -> str:
    return re.sub(r"\W", "_", name).lower().removeprefix("arg_")


def _refusal_in(record: logging.LogRecord) -> Refusal | None:
    match str(record.msg), record.args:
        case text, (str(node), str(op)) if "not supported" in text:
            return Refusal(f"tf2onnx cannot translate {op}", op, node, lacks_op=True)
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


def convert_to_tflite(
    host: Host, entry: ConverterInput, output: str, weights: str | None = None
) -> list[Refusal]:
    """Writes `output`, with built-in ops only, or else says why not. It needs a signature.

    `weights` is 'int8' or 'float16', for the converter's quantization without calibration.
    """
    tf = tf_import.tensorflow()
    try:
        converter = tf.lite.TFLiteConverter.from_saved_model(
            entry.path, [entry.signature], set(entry.tags)
        )
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if weights else []
        converter.target_spec.supported_types = [tf.float16] if weights == "float16" else []
        content = converter.convert()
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
        return Refusal(f"TFLite has no built-in op for this {op}", op, node, lacks_op=True)
    return Refusal(f"the TFLite converter fails: {brief(data.error_message)}", op, node)


def brief(error: object) -> str:
    """The first line of an error."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_REASON_LENGTH] if lines else type(error).__name__
