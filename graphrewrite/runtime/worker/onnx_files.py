"""Completes the model that tf2onnx has made, and writes it. This code runs in the worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphrewrite.runtime.worker.sessions import Host

NamedDims: TypeAlias = Sequence[int | str]

SIGNATURE_PROPERTY = "signature"


class ExternalTensor(NamedTuple):
    """An input that stands for a weight, and where its bytes are."""

    name: str
    location: str
    offset: int
    length: int


@dataclass(frozen=True, kw_only=True)
class OnnxOptions:
    """What the file gets besides its nodes."""

    opset: int | None = None
    signature: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # In the file, for a GraphDef's tensors.
    shapes: Mapping[str, NamedDims] = field(default_factory=dict)
    weights: Sequence[ExternalTensor] = ()


def write(model: Any, opset: int, options: OnnxOptions, path: str) -> None:
    """Raises if ONNX's checker rejects the result."""
    import onnx

    # Past tf2onnx's last opset, the ops that it writes have only gained types and options.
    for each in model.opset_import:
        each.version = each.version if each.domain else opset
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import)
    )
    if options.signature is not None:
        model.metadata_props.add(key=SIGNATURE_PROPERTY, value=options.signature)
    _attach_weights(model.graph, options.weights)
    ends = [*model.graph.input, *model.graph.output]
    for end in ends:
        _name_axes(end, options.shapes.get(end.name))

    # The checker wants a rank for each, which ONNX Runtime does not, and a model may have none.
    unranked = [e.type.tensor_type for e in ends if not e.type.tensor_type.HasField("shape")]
    for tensor_type in unranked:
        tensor_type.shape.SetInParent()
    onnx.save(model, path)
    onnx.checker.check_model(path)
    if unranked:
        for tensor_type in unranked:
            tensor_type.ClearField("shape")
        onnx.save(model, path)


def count_loops(host: Host, path: str) -> int:
    """How many loops with a matrix product the top graph of a file has."""
    import onnx

    nodes = onnx.load(path, load_external_data=False).graph.node
    bodies = (a.g for node in nodes if node.op_type in ("Loop", "Scan") for a in node.attribute)
    return sum(any(node.op_type in ("MatMul", "Gemm") for node in body.node) for body in bodies)


def _attach_weights(graph: Any, weights: Sequence[ExternalTensor]) -> None:
    by_name = {weight.name: weight for weight in weights}
    for end in [end for end in graph.input if end.name in by_name]:
        tensor_type, weight = end.type.tensor_type, by_name[end.name]
        dims = [dim.dim_value for dim in tensor_type.shape.dim]
        tensor = graph.initializer.add(name=end.name, data_type=tensor_type.elem_type, dims=dims)
        tensor.data_location = tensor.EXTERNAL
        for key in ("location", "offset", "length"):
            tensor.external_data.add(key=key, value=str(getattr(weight, key)))
        graph.input.remove(end)


def _name_axes(end: Any, known: NamedDims | None) -> None:
    tensor_type = end.type.tensor_type
    if known is not None and not tensor_type.HasField("shape"):
        tensor_type.shape.SetInParent()
        for _ in known:
            tensor_type.shape.dim.add()
    dims = tensor_type.shape.dim
    if known is None or len(known) != len(dims):
        known = [f"{end.name}_axis{axis}" for axis in range(len(dims))]
    for dim, size in zip(dims, known, strict=True):
        if not dim.HasField("dim_value"):
            setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
