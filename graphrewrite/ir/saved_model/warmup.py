"""The requests that TensorFlow Serving runs while it loads a model.

It refuses to load a model if one of them fails, so they are part of the model's interface.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError

from graphrewrite.errors import EditError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.metadata.signatures import ServedSignature, ServedTensor, served_signatures
from graphrewrite.ir.query.check import Problem, Severity
from graphrewrite.ir.saved_model import warmup_pb2
from graphrewrite.ir.saved_model.files import drop_side_file, read_side_file, write_side_file
from graphrewrite.ir.saved_model.serving_apis import (
    EXAMPLE_APIS,
    ExampleApi,
    offers,
    why_not_predict,
)
from graphrewrite.ir.storage.tfrecord import read_records, write_records
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor, wrap_tensor, write_tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
MAX_REQUESTS = 1000
DEFAULT_SIGNATURE = "serving_default"

Signatures: TypeAlias = Mapping[str, ServedSignature]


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
        return {key: _tensor(request.inputs[key], key) for key in sorted(request.inputs)}
    except DecodeError:
        raise ValueError("an input is not a TensorProto") from None


def _tensor(data: bytes, key: str) -> Tensor:
    stored = schema.TensorProto.FromString(data)
    tensor = wrap_tensor(stored)
    if stored.tensor_shape.unknown_rank or min(tensor.shape, default=0) < 0:
        raise ValueError(f"the tensor for '{key}' has no definite shape")
    if stored.tensor_content:  # Elements in a typed field are repeated to fill the shape.
        try:
            tensor.numpy()
        except EditError:
            raise ValueError(f"the bytes for '{key}' do not fit its shape") from None
    return tensor


def check_warmup(model: Module) -> Iterator[Problem]:
    """The faults of the warm-up file. An error stops TensorFlow Serving from loading."""
    try:
        logs = stored_logs(model)
    except ValueError as damage:
        yield _problem(f"cannot be read: {damage}")
        return
    if len(logs) > MAX_REQUESTS:
        yield _problem(f"has {len(logs):,} requests, and at most {MAX_REQUESTS:,} are allowed")
    signatures = served_signatures(model) if logs else {}
    any_batch = {key: _with_any_batch(signature) for key, signature in signatures.items()}
    found: dict[str, Severity] = {}
    for log in logs:
        if reason := _why_refused(log):
            found[f"has a record that the server refuses: {reason}"] = "error"
        elif reason := why_misfit(log, any_batch):
            found[f"has a request that does not fit the model: {reason}"] = "error"
        elif reason := why_misfit(log, signatures):
            found[f"has a request of another batch size, which may fail: {reason}"] = "warning"
    yield from (_problem(message, severity) for message, severity in found.items())


def update_warmup(model: Module, before: Signatures) -> str | None:
    """Makes the requests that fitted the signatures `before` fit the present ones, or drops them.

    A signature or key counts as renamed when its tensors are found under another name. Returns a
    warning if requests were lost.
    """
    try:
        logs = stored_logs(model)
    except ValueError:  # It was of no use before the edit either, and the check says so.
        return None
    now, original = served_signatures(model), serialize_logs(logs)
    kept, reasons = [], []
    for log in logs:
        if not why_misfit(log, before):
            for request, api in requests_of(log):
                _follow(request, api, before, now)
            if reason := why_misfit(log, now):
                reasons.append(reason)
                continue
        kept.append(log)
    if reasons and not kept:
        drop_side_file(model, WARMUP_FILE)
    elif (updated := serialize_logs(kept)) != original:
        write_side_file(model, WARMUP_FILE, updated)
    if not reasons:
        return None
    lost = f"loses {len(reasons)} of its {len(logs)} requests" if kept else "is dropped"
    return (
        f"The warm-up file {lost}, since a request no longer fits: {reasons[0]}. "
        "Write a new one with add_warmup."
    )


def stored_logs(model: Module) -> list[Proto]:
    # The file is for the MetaGraph that is served. Any others have signatures of their own.
    is_served = "serve" in model.tags or (
        model.kind == "saved_model" and len(model._message.meta_graphs) == 1
    )
    try:
        return parse_logs(read_side_file(model, WARMUP_FILE) or b"") if is_served else []
    except OSError as error:
        raise ValueError(error.strerror) from None


def _problem(message: str, severity: Severity = "error") -> Problem:
    text = f"the warm-up file {WARMUP_FILE.as_posix()} {message}"
    return Problem(severity=severity, kind="warmup", message=text)


def _with_any_batch(signature: ServedSignature) -> ServedSignature:
    """The server feeds a tensor whatever its input declares, and many models take more rows."""
    inputs = {
        key: t._replace(shape=Shape([None, *t.shape.dims[1:]])) if t.shape.dims else t
        for key, t in signature.inputs.items()
    }
    return dataclasses.replace(signature, inputs=inputs)


def _why_refused(log: Proto) -> str | None:
    """Why a record fails on any model, if it does. The server skips one of an unknown kind."""
    kind = log.WhichOneof("kind")
    if kind in ("session_run_log", "predict_streamed_log"):
        return f"it is a {kind}"
    if kind in (None, "predict_log"):
        return None
    request = getattr(log, kind).request
    if not (
        request.input.example_list.examples or request.input.example_list_with_context.examples
    ):
        return f"a {kind} has no examples"
    if kind != "multi_inference_log":
        return None
    if {task.method_name for task in request.tasks} - EXAMPLE_APIS.keys():
        return "a task's method is neither Classify nor Regress"
    names = {task.model_spec.name for task in request.tasks}
    if len(names) != 1 or "" in names:
        return f"the tasks of a {kind} do not name one model"
    if len(set(map(signature_of, request.tasks))) < len(request.tasks):
        return "two tasks call the same signature"
    return None


def requests_of(log: Proto) -> list[tuple[Proto, ExampleApi | None]]:
    """Each part of a record that names a signature, with its API unless that is Predict."""
    match log.WhichOneof("kind"):
        case "predict_log":
            return [(log.predict_log.request, None)]
        case "classify_log":
            return [(log.classify_log.request, "Classify")]
        case "regress_log":
            return [(log.regress_log.request, "Regress")]
    tasks = log.multi_inference_log.request.tasks
    return [(t, EXAMPLE_APIS[t.method_name]) for t in tasks if t.method_name in EXAMPLE_APIS]


def why_misfit(log: Proto, signatures: Signatures) -> str | None:
    for request, api in requests_of(log):
        key = signature_of(request)
        if key not in signatures:
            return f"there is no signature '{key}'"
        if api and not offers(signatures[key], api):
            return f"the signature '{key}' does not have the keys that {api} needs"
        if not api and (reason := _why_not_predict(request, signatures[key])):
            return f"in the signature '{key}', {reason}"
    return None


def _why_not_predict(request: Proto, signature: ServedSignature) -> str | None:
    try:
        return why_not_predict(signature, inputs_of(request), request.output_filter)
    except ValueError as damage:
        return str(damage)


def _follow(request: Proto, api: ExampleApi | None, before: Signatures, now: Signatures) -> None:
    old_key = signature_of(request)
    old = before[old_key]
    # Only a signature that is new or changed can be the old one under another key.
    same = [
        key
        for key, new in now.items()
        if _tensors(new) == _tensors(old) and (key == old_key or new != before.get(key))
    ]
    key = same[0] if same and old_key not in same else old_key
    if key != old_key:
        request.model_spec.signature_name = key
    if key in now and not api:
        inputs = _new_keys(old.inputs, now[key].inputs)
        outputs = _new_keys(old.outputs, now[key].outputs)
        fed = {inputs[name]: tensor for name, tensor in request.inputs.items() if name in inputs}
        request.inputs.clear()
        request.inputs.update(fed)
        wanted = (outputs[name] for name in request.output_filter if name in outputs)
        request.output_filter[:] = list(dict.fromkeys(wanted))


def _tensors(signature: ServedSignature) -> list[set[tuple[str, ...]]]:
    return [{t.names for t in side.values()} for side in (signature.inputs, signature.outputs)]


def _new_keys(old: Mapping[str, ServedTensor], new: Mapping[str, ServedTensor]) -> dict[str, str]:
    """The key that each old one has now: that of its tensor, or else the same. Some have none."""
    by_tensor = {tensor.names: key for key, tensor in new.items()}
    keys = {key: key for key in old if key in new}
    for key, tensor in old.items():
        if tensor.names in by_tensor and not (key in new and new[key].names == tensor.names):
            keys[key] = by_tensor[tensor.names]
    return keys
