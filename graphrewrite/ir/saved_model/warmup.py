"""The requests that TensorFlow Serving runs while it loads a model.

It refuses to load a model if one of them fails, so they are part of the model's interface.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError

from graphrewrite.ir.saved_model import warmup_pb2
from graphrewrite.ir.storage.tfrecord import read_records, write_records
from graphrewrite.ir.types.tensors import Tensor, wrap_tensor, write_tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
MAX_REQUESTS = 1000
DEFAULT_SIGNATURE = "serving_default"


def parse_logs(data: bytes) -> list[Proto]:
    """The PredictionLog messages of a warm-up file. Raises ValueError if it is damaged."""
    try:
        return [warmup_pb2.PredictionLog.FromString(record) for record in read_records(data)]
    except DecodeError:
        raise ValueError("a record is not a PredictionLog") from None


def serialize_logs(logs: Iterable[Proto]) -> bytes:
    """The contents of a warm-up file."""
    return write_records(log.SerializeToString(deterministic=True) for log in logs)


def predict_log(signature: str, inputs: Mapping[str, Tensor]) -> Proto:
    """The record of one Predict call."""
    log = warmup_pb2.PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name = signature
    for key, tensor in inputs.items():
        write_tensor(tensor, stored := schema.TensorProto())
        request.inputs[key] = stored.SerializeToString()
    return log


def signature_of(request: Proto) -> str:
    """The key of the signature that a request calls."""
    return request.model_spec.signature_name or DEFAULT_SIGNATURE


def inputs_of(request: Proto) -> dict[str, Tensor]:
    """What a Predict request feeds, by key. Raises ValueError if a tensor is damaged."""
    try:
        return {
            key: wrap_tensor(schema.TensorProto.FromString(request.inputs[key]))
            for key in sorted(request.inputs)
        }
    except DecodeError:
        raise ValueError("an input is not a TensorProto") from None
