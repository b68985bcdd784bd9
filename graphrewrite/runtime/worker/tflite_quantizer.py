"""Lowers the precision of a TFLite file, with TensorFlow's tools. This code runs in the worker."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker import quantizing
from graphrewrite.runtime.worker.converters import convert_to_tflite
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.runtime.worker.quantizing import Job, Layers, Method, Quantizer
from graphrewrite.runtime.worker.sessions import Host

_LAYER_OPS = (
    *("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"),
    *("GATHER", "EMBEDDING_LOOKUP", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
)
_PREPARED = "prepared.tflite"
_DEQUANTIZE_VERSIONS = {"float16": 3, "int8": 5}  # The first with that type, for each channel.


class _Op(NamedTuple):
    graph: Any
    operator: Any
    kind: str

    @property
    def output_names(self) -> list[str]:
        return [self.graph.tensors[index].name.decode() for index in self.operator.outputs]

    @property
    def name(self) -> str:
        """The converter joins the names of all nodes that it has fused."""
        return next(iter(self.output_names), "").partition(";")[0]


class _File:
    def __init__(self, path: str | Path) -> None:
        tf_import.tensorflow()
        from tensorflow.lite.python import schema_py_generated as schema
        from tensorflow.lite.tools import flatbuffer_utils

        self.schema, self._utils = schema, flatbuffer_utils
        self.model = flatbuffer_utils.convert_bytearray_to_object(Path(path).read_bytes())

    def ops(self) -> list[_Op]:
        names = vars(self.schema.BuiltinOperator).items()
        kinds = {code: name for name, code in names if name.isupper()}
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in self.model.operatorCodes]
        return [
            _Op(graph, operator, kinds[codes[operator.opcodeIndex]])
            for graph in self.model.subgraphs
            for operator in graph.operators or ()
        ]

    def weights(self, tensor: Any) -> Array | None:
        """The value of a float32 constant."""
        data = self.model.buffers[tensor.buffer].data
        if data is None or not len(data) or tensor.type != self.schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(() if tensor.shape is None else tensor.shape)

    def weights_of(self, op: _Op) -> Iterator[tuple[int, Array]]:
        """By their places among the inputs."""
        for slot, index in enumerate(op.operator.inputs):
            if index >= 0 and (array := self.weights(op.graph.tensors[index])) is not None:
                yield slot, array

    def is_layer(self, op: _Op, least: int) -> bool:
        sizes = (array.size for _, array in self.weights_of(op) if array.ndim > 1)
        return op.kind in _LAYER_OPS and max(sizes, default=0) >= least

    def has_int8_weights(self, op: _Op) -> bool:
        types = {op.graph.tensors[index].type for index in op.operator.inputs[:2]}
        return op.kind in _LAYER_OPS and self.schema.TensorType.INT8 in types

    def add_constant(self, graph: Any, name: bytes, array: Array) -> int:
        buffer, tensor = self.schema.BufferT(), self.schema.TensorT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        tensor.name, tensor.shape, tensor.buffer = name, list(array.shape), len(self.model.buffers)
        tensor.type = getattr(self.schema.TensorType, array.dtype.name.upper())
        self.model.buffers.append(buffer)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def save(self, path: str) -> None:
        """Without the weights that nothing reads any more."""
        needed = {each.buffer for each in self.model.metadata or ()}
        dequantizing = {id(op.operator) for op in self.ops() if op.kind == "DEQUANTIZE"}
        for graph in self.model.subgraphs:
            read, operators = set(graph.outputs), []
            for operator in reversed(graph.operators or ()):
                if id(operator) not in dequantizing or read.intersection(operator.outputs):
                    operators.append(operator)
                    read.update(() if operator.inputs is None else operator.inputs)
            graph.operators = operators[::-1]
            needed.update(t.buffer for index, t in enumerate(graph.tensors) if index in read)
        for index, buffer in enumerate(self.model.buffers):
            buffer.data = buffer.data if index in needed else None
        Path(path).write_bytes(self._utils.convert_object_to_bytearray(self.model))


def int8_methods(host: Host, path: str) -> list[Method]:
    """Calibration gives every op 8 bits, which attention and the norms around it seldom bear."""
    has_attention = {"BATCH_MATMUL", "SOFTMAX"} <= {op.kind for op in _File(path).ops()}
    return [Method.CALIBRATED, Method.DYNAMIC][:: -1 if has_attention else 1]


def prepare(host: Host, job: Job) -> Layers:
    file, prepared = _File(job.path), job.folder / _PREPARED
    if job.method is Method.CALIBRATED:
        prepared.write_bytes(_calibrated(job, file.model.signatureDefs[0]))
    else:
        assert job.source
        weights = "float16" if job.method is Method.FLOAT16 else "int8"
        if refusals := convert_to_tflite(host, job.source, str(prepared), weights):
            raise Rejected(refusals[0].reason)
    if job.method is Method.TRAINED:
        file = _File(prepared)
        left = (op.name for op in file.ops() if file.is_layer(op, quantizing.MIN_WEIGHTS))
        names = [op.name for op in file.ops() if file.has_int8_weights(op)]
        return Layers(names, dict.fromkeys(left, "it was not trained for 8 bits"))
    least = 1 if job.method is Method.CALIBRATED else quantizing.MIN_WEIGHTS
    return Layers(list({op.name: None for op in file.ops() if file.is_layer(op, least)}), {})


def write(host: Host, job: Job, keep: Collection[str], output: str) -> None:
    file, prepared = _File(job.path), job.folder / _PREPARED
    if job.method is Method.CALIBRATED:
        from tensorflow.lite.python.convert import mlir_quantize

        ops = file.ops()
        owners = quantizing.owners([(op.name, file.is_layer(op, 1)) for op in ops])
        kept = (op for op, owner in zip(ops, owners, strict=True) if owner in keep)
        names = [name for op in kept for name in op.output_names]
        Path(output).write_bytes(mlir_quantize(prepared.read_bytes(), denylisted_nodes=names))
    elif keep:
        lowered = _File(prepared)
        _restore_weights(lowered, file, keep)
        lowered.save(output)
    else:
        Path(output).write_bytes(prepared.read_bytes())


def store_small(host: Host, path: str, output: str) -> None:
    file = _File(path)
    schema, codes = file.schema, file.model.operatorCodes
    for graph in file.model.subgraphs:
        for index, tensor in enumerate(list(graph.tensors)):
            weights = file.weights(tensor)
            if weights is None or not (small := quantizing.without_loss(weights)):
                continue
            stored = file.add_constant(graph, tensor.name + b"_stored", small.values)
            if small.scales is not None:
                ranges = graph.tensors[stored].quantization = schema.QuantizationParametersT()
                ranges.scale, ranges.quantizedDimension = small.scales, small.axis
                ranges.zeroPoint = np.zeros(len(small.scales), np.int64)
            code, operator = schema.OperatorCodeT(), schema.OperatorT()
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
            code.version = _DEQUANTIZE_VERSIONS[small.values.dtype.name]
            operator.opcodeIndex, operator.inputs, operator.outputs = len(codes), [stored], [index]
            codes.append(code)
            graph.operators.insert(0, operator)
            tensor.buffer = 0
    file.save(output)


def _calibrated(job: Job, signature: Any) -> bytes:
    """The file with the range of each tensor. The converter would start anew for each choice."""
    from tensorflow.lite.python.optimize import calibrator

    key, names = signature.signatureKey.decode(), [each.name.decode() for each in signature.inputs]
    content = calibrator.add_intermediate_tensors(Path(job.path).read_bytes())
    calls = ((key, {name: call[name] for name in names}) for call in job.read_calls())
    return bytes(calibrator.Calibrator(content).calibrate(lambda: calls))


def _restore_weights(lowered: _File, original: _File, keep: Collection[str]) -> None:
    """The converter cannot leave layers out, but it writes them in the same order either way."""
    theirs = collections.defaultdict(list)
    for op in reversed(lowered.ops()):
        theirs[op.kind].append(op)
    ours = [op for op in original.ops() if op.kind in _LAYER_OPS]
    if any(len(theirs[kind]) != n for kind, n in collections.Counter(o.kind for o in ours).items()):
        raise Rejected("the converter gives other layers when it quantizes")
    for op in ours:
        graph, operator, _ = theirs[op.kind].pop()
        if op.name not in keep:
            continue
        inputs = operator.inputs = list(operator.inputs)
        for slot, array in original.weights_of(op):
            inputs[slot] = lowered.add_constant(graph, b"%s_%d" % (op.name.encode(), slot), array)
        for reader in theirs["DEQUANTIZE"]:  # Behind a lookup in a table of int8.
            if reader.graph is graph and list(reader.operator.inputs) == list(operator.outputs):
                operator.outputs = reader.operator.outputs
                graph.operators.remove(reader.operator)


QUANTIZER = Quantizer(int8_methods, prepare, write, store_small)
