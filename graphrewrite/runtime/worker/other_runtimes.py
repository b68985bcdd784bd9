"""Runs converted models in ONNX Runtime, TFLite and OpenCV. This code runs in the worker."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.worker.converters import Refusal, brief
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.runtime.worker.onnx_files import SIGNATURE_PROPERTY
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


class FileInterface(NamedTuple):
    """What an ONNX or TFLite file takes and gives."""

    signature: str | None
    inputs: Mapping[str, tuple[int | None, ...] | None]  # The shape of each.
    outputs: Sequence[str]


class OnnxFile:
    """A model in ONNX Runtime, on the CPU."""

    def __init__(self, path: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # It raises its errors too.
        # Its idle threads would spin while another model is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._session, self.runtime = session, f"ONNX Runtime {onnxruntime.__version__}"
        self.interface = FileInterface(
            session.get_modelmeta().custom_metadata_map.get(SIGNATURE_PROPERTY),
            {  # It reports an unknown rank as it does a scalar.
                each.name: tuple(n if isinstance(n, int) else None for n in each.shape) or None
                for each in session.get_inputs()
            },
            [each.name for each in session.get_outputs()],
        )

    def bind(self, inputs: Arrays) -> Callable[[], Mapping[str, Any]]:
        """The call with its inputs. tf2onnx drops those that nothing reads."""
        feeds = {name: decoded(x) for name, x in inputs.items() if name in self.interface.inputs}
        names = self.interface.outputs
        return lambda: dict(zip(names, self._session.run(None, feeds), strict=True))


class TfLiteFile:
    """A model in LiteRT, or without that in TensorFlow's own interpreter."""

    def __init__(self, path: str) -> None:
        if is_installed("ai_edge_litert"):
            import ai_edge_litert
            from ai_edge_litert.interpreter import Interpreter

            self.runtime, load = f"LiteRT {ai_edge_litert.__version__}", Interpreter
        else:
            tf = tf_import.tensorflow()
            self.runtime, load = f"TFLite {tf.__version__}", tf.lite.Interpreter
        self._interpreter = interpreter = load(path, num_threads=os.cpu_count())
        keys = sorted(interpreter.get_signature_list(), key=lambda key: key != "serving_default")
        self._runner = interpreter.get_signature_runner(keys[0]) if keys else None
        if self._runner:
            ends = [self._runner.get_input_details(), self._runner.get_output_details()]
        else:
            sides = (interpreter.get_input_details(), interpreter.get_output_details())
            ends = [{each["name"]: each for each in side} for side in sides]
        self._inputs, self._outputs = ends
        shapes = {
            name: tuple(None if n < 0 else int(n) for n in each["shape_signature"]) or None
            for name, each in self._inputs.items()
        }
        self.interface = FileInterface(keys[0] if keys else None, shapes, list(self._outputs))

    def bind(self, inputs: Arrays) -> Callable[[], Mapping[str, Any]]:
        """The call with its inputs."""
        feeds = {name: np.asarray(x) for name, x in inputs.items() if name in self._inputs}
        return functools.partial(self._runner or self._run_without_signature, **feeds)

    def _run_without_signature(self, /, **feeds: Array) -> Arrays:
        interpreter = self._interpreter
        for name, value in feeds.items():
            interpreter.resize_tensor_input(self._inputs[name]["index"], value.shape)
        interpreter.allocate_tensors()
        for name, value in feeds.items():
            interpreter.set_tensor(self._inputs[name]["index"], value)
        interpreter.invoke()
        return {name: interpreter.get_tensor(each["index"]) for name, each in self._outputs.items()}


FILE_TYPES: Mapping[str, type[OnnxFile | TfLiteFile]] = {".onnx": OnnxFile, ".tflite": TfLiteFile}


def open_file(path: str) -> OnnxFile | TfLiteFile:
    """Loads a file in the runtime that its suffix names."""
    return FILE_TYPES[Path(path).suffix.lower()](path)


def interface_of_file(host: Host, path: str) -> FileInterface:
    return open_file(path).interface


def run_file(host: Host, calls: Sequence[Arrays], *, path: str) -> Answers:
    """Makes the calls on an ONNX or TFLite file."""
    file = open_file(path)

    def run(inputs: Arrays) -> Arrays:
        return {name: encoded(value) for name, value in file.bind(inputs)().items()}

    return Answers(file.runtime, list(map(run, calls)))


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
            return {name: encoded(value) for name, value in results.items()}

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


def decoded(array: Array) -> Array:
    """ONNX Runtime takes text where TensorFlow has bytes."""
    array = np.asarray(array)
    if array.dtype != object:
        return array
    texts = [item.decode(errors="replace") for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def encoded(value: Any) -> Array:
    """A result as TensorFlow gives it, with strings as bytes in an array of objects."""
    array = np.array(value)
    if array.dtype.kind not in "OSU":
        return array
    items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)
