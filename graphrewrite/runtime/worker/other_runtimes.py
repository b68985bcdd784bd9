"""Runs converted models in ONNX Runtime, TFLite and OpenCV. This code runs in the worker."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.worker.converters import Refusal, brief
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.runtime.worker.sessions import Host

Arrays: TypeAlias = Mapping[str, Array]
OutputType: TypeAlias = tuple[np.dtype[Any] | None, tuple[int | None, ...] | None]
"""The dtype and shape that an output has in TensorFlow, as far as they are known."""


class Answers(NamedTuple):
    """The outputs of each call, and the name and version of what computed them."""

    runtime: str
    outputs: list[Arrays]


def is_installed(module: str) -> bool:
    """Whether a top-level module can be imported."""
    return importlib.util.find_spec(module) is not None


def run_in_onnx(
    host: Host, calls: Sequence[Arrays], *, path: str, outputs: Sequence[str]
) -> Answers:
    """Makes the calls in ONNX Runtime, on the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    needed = {each.name for each in session.get_inputs()}  # tf2onnx drops unread inputs.

    def run(inputs: Arrays) -> Arrays:
        feeds = {name: _decoded(value) for name, value in inputs.items() if name in needed}
        results = session.run(list(outputs), feeds)
        return dict(zip(outputs, map(_encoded, results), strict=True))

    return Answers(f"ONNX Runtime {onnxruntime.__version__}", list(map(run, calls)))


def run_in_tflite(host: Host, calls: Sequence[Arrays], *, path: str) -> Answers:
    """Makes the calls in LiteRT, or without that in TensorFlow's own interpreter."""
    if is_installed("ai_edge_litert"):
        import ai_edge_litert
        from ai_edge_litert.interpreter import Interpreter

        runtime, interpreter = f"LiteRT {ai_edge_litert.__version__}", Interpreter(path)
    else:
        tf = tf_import.tensorflow()
        runtime, interpreter = f"TFLite {tf.__version__}", tf.lite.Interpreter(path)
    runner = interpreter.get_signature_runner()

    def run(inputs: Arrays) -> Arrays:
        return {name: _encoded(value) for name, value in runner(**inputs).items()}

    return Answers(runtime, list(map(run, calls)))


def run_in_opencv(
    host: Host, calls: Sequence[Arrays], *, path: str, outputs: Mapping[str, OutputType]
) -> Answers:
    """Makes the calls in OpenCV's dnn module. Inputs and outputs have TensorFlow's layout."""
    import cv2

    def run(inputs: Arrays) -> Arrays:
        blobs = _forward(network, inputs, list(outputs))
        return dict(zip(outputs, map(_from_blob, blobs, outputs.values()), strict=True))

    try:
        network = cv2.dnn.readNetFromTensorflow(path)
        return Answers(f"OpenCV {cv2.__version__}", list(map(run, calls)))
    except cv2.error as error:
        raise Rejected(_opencv_reason(error)) from None


def run_in_tensorflow(
    host: Host, calls: Sequence[Arrays], *, path: str, outputs: Sequence[str]
) -> Answers:
    """Makes the calls on a frozen graph, whose inputs and outputs are named as nodes."""
    tf = tf_import.tensorflow()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(schema.GraphDef.FromString(Path(path).read_bytes()), name="")

        def run(inputs: Arrays) -> Arrays:
            feeds = {f"{name}:0": value for name, value in inputs.items()}
            results = session.run({name: f"{name}:0" for name in outputs}, feeds)
            return {name: _encoded(value) for name, value in results.items()}

        return Answers(f"TensorFlow {tf.__version__}", list(map(run, calls)))


def refusals_of_opencv(host: Host, path: str, inputs: Arrays) -> list[Refusal]:
    """The first node that OpenCV cannot read or run, in a frozen graph with producers first.

    OpenCV's errors seldom name the node, so this bisects over the beginnings of the graph.
    """
    import cv2

    nodes = schema.GraphDef.FromString(Path(path).read_bytes()).node
    sources = [node for node in nodes if node.op in ("Const", "Placeholder")]
    layers = [node for node in nodes if node.op not in ("Const", "Placeholder")]

    def failure(count: int) -> str | None:
        content = schema.GraphDef(node=[*sources, *layers[:count]]).SerializeToString()
        try:
            network = cv2.dnn.readNetFromTensorflow(np.frombuffer(content, np.uint8))
            _forward(network, inputs, network.getUnconnectedOutLayersNames())
        except cv2.error as error:
            return _opencv_reason(error)
        return None

    good, bad = 0, len(layers)
    if (reason := failure(bad)) is None:
        return []
    while bad - good > 1:
        middle = (good + bad) // 2
        if found := failure(middle):
            bad, reason = middle, found
        else:
            good = middle
    if not layers:
        return [Refusal(f"OpenCV fails: {reason}")]
    node = layers[bad - 1]
    return [Refusal(f"OpenCV fails on this {node.op}: {reason}", node.op, node.name)]


def _forward(network: Any, inputs: Arrays, outputs: Sequence[str]) -> Sequence[Array]:
    for name, value in inputs.items():
        blob = np.moveaxis(value, -1, 1) if value.ndim in (4, 5) else value
        network.setInput(np.ascontiguousarray(blob, np.float32), name)
    return [np.array(blob) for blob in network.forward(outputs)]  # It reuses their memory.


def _from_blob(blob: Array, type_: OutputType) -> Array:
    """OpenCV has only floats, at least two axes, and the channels of an image first."""
    dtype, dims = type_
    if dtype is not None and dtype.kind in "iub" and (blob == blob.round()).all():
        blob = blob.astype(dtype)
    if dims is not None and len(dims) < 2:
        return blob.reshape(() if blob.size == 1 and not dims else -1)
    if blob.ndim in (4, 5):
        image = np.moveaxis(blob, 1, -1)
        if all(
            wanted in (None, size) for wanted, size in zip(dims or (), image.shape, strict=False)
        ):
            return image
    return blob


def _opencv_reason(error: Any) -> str:
    return brief(" ".join(str(error.err or error).replace("\n>", " ").split()))


def _decoded(array: Array) -> Array:
    """ONNX Runtime takes text where TensorFlow has bytes."""
    if array.dtype != object:
        return array
    texts = [item.decode(errors="replace") for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _encoded(value: Any) -> Array:
    """A result as TensorFlow gives it, with strings as bytes in an array of objects."""
    array = np.array(value)
    if array.dtype.kind not in "OSU":
        return array
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)
