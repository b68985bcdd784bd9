"""What is in a model, in figures."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphrewrite import ops
from graphrewrite.analysis.call_graph import CallGraph
from graphrewrite.display import plain
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import is_modified, meta_graph_of, source_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import (
    ServedSignature,
    ServedTensor,
    served_signatures,
)
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import is_registered, serialized_size
from graphrewrite.ir.types.attr_names import MUST_COMPILE
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.views.example_features import FeatureSummary, features_of
from graphrewrite.views.xla_programs import XlaProgram, xla_programs

_LARGEST = 3


@dataclass(frozen=True, kw_only=True)
class GraphSummary:
    nodes: int
    is_needed: bool  # By the outputs, as opposed to saving, restoring or Python's own use.
    is_compiled: bool
    calls: dict[str, int]  # How many nodes name each function.


@dataclass(frozen=True, kw_only=True)
class Weight:
    name: str
    type: str
    elements: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    kind: str
    tags: list[str]
    tensorflow_version: str
    entries: dict[str, ServedSignature]  # See `entries_of`.
    features: list[FeatureSummary]
    graphs: dict[str, GraphSummary]  # The top graph's name is empty.
    ops: dict[str, int]
    needed_ops: dict[str, int]  # Of the nodes that the outputs depend on.
    devices: dict[str, int]
    control_flow: dict[str, int]
    xla: dict[str, int]
    xla_programs: list[XlaProgram]
    unregistered_ops: dict[str, int]
    variables: int
    variable_elements: int
    variable_bytes: int
    constant_bytes: int
    float32_bytes: int  # Of the variables and constants.
    largest: list[Weight]
    file_bytes: dict[str, int]

    @property
    def nodes(self) -> int:
        return sum(self.ops.values())

    def to_dict(self) -> dict[str, Any]:
        """The facts that programs may rely on. The rest is chosen and worded for people."""
        return {
            "kind": self.kind,
            "tags": self.tags,
            "tensorflow_version": self.tensorflow_version,
            "entries": entries_to_dicts(self.entries),
            "features": plain(self.features),
            "nodes": self.nodes,
            "functions": [{"name": n, "nodes": g.nodes} for n, g in self.graphs.items() if n],
            "ops": self.ops,
            "needed_ops": self.needed_ops,
            "unregistered_ops": self.unregistered_ops,
            "xla_programs": plain(self.xla_programs),
            "devices": self.devices,
            "variables": self.variables,
            "variable_bytes": self.variable_bytes,
            "constant_bytes": self.constant_bytes,
        }


def summarize(model: Model) -> Summary:
    nodes = [node for graph in model.graphs for node in graph.nodes]
    calls = CallGraph(model)
    compiled = calls.compiled_by_xla()
    on_top = ancestors(output_nodes(model))
    needed_functions = calls.reached_from(f for n, f in calls.calls_in(model.graph) if n in on_top)
    handles = {
        str(n.attrs.get("shared_name", "")) or n: n for n in _find(model, *sorted(ops.VARIABLES))
    }
    variables = list(map(_variable, handles.values()))
    constants = list(_find(model, "Const"))
    heavy = map(_constant, heapq.nlargest(_LARGEST, constants, key=serialized_size))
    meta = meta_graph_of(model)
    op_counts = _ranked(node.op for node in nodes)
    examples = {node.op: node for node in nodes}
    return Summary(
        kind=model.kind,
        tags=list(model.tags),
        tensorflow_version="" if meta is None else meta.meta_info_def.tensorflow_version,
        entries=entries_of(model),
        features=features_of(model),
        graphs={
            graph.name: GraphSummary(
                nodes=graph.node_count,
                is_needed=graph is model.graph or graph in needed_functions,
                is_compiled=graph in compiled,
                calls=dict(Counter(callee.name for _, callee in calls.calls_in(graph))),
            )
            for graph in model.graphs
        },
        ops=op_counts,
        needed_ops=_ranked(n.op for n in nodes if n in on_top or n.graph in needed_functions),
        devices=_ranked(map(device_name, nodes)),
        control_flow=_control_flow(model, op_counts),
        xla=_ranked(filter(None, map(_xla_role, nodes))),
        xla_programs=xla_programs(model),
        unregistered_ops={op: n for op, n in op_counts.items() if not is_registered(examples[op])},
        variables=len(variables),
        variable_elements=sum(variable.elements for variable in variables),
        variable_bytes=sum(variable.bytes for variable in variables),
        constant_bytes=sum(map(serialized_size, constants)),
        float32_bytes=sum(
            variable.bytes
            for node, variable in zip(handles.values(), variables, strict=True)
            if node.attrs.get("dtype") is DType.FLOAT32
        )
        + sum(serialized_size(n) for n in constants if n.attrs.get("dtype") is DType.FLOAT32),
        largest=heapq.nlargest(_LARGEST, [*variables, *heavy], key=lambda weight: weight.bytes),
        file_bytes=_file_bytes(model),
    )


def output_nodes(model: Model) -> list[Node]:
    """The nodes that callers fetch: the declared outputs, or else those of the signatures."""
    declared = [*(value.node for value in model.outputs), *model.targets]
    tensors = (t for signature in model.signatures.values() for t in signature.outputs.values())
    return declared or [value.node for tensor in tensors for value in tensor.values]


def device_name(node: Node) -> str:
    """One spelling for each device."""
    name = node.device
    device = parse_device(name) if name else None
    return name if device is None else str(device)


def type_of(value: Value) -> str:
    return f"{value.dtype or '?'}{value.shape}"


def type_to_dict(dtype: DType | None, shape: Shape) -> dict[str, Any]:
    """None is unknown: as the dtype, as the whole shape, or as one of its sizes."""
    dims = None if shape.dims is None else list(shape.dims)
    return {"dtype": str(dtype) if dtype else None, "shape": dims}


def _file_bytes(model: Model) -> dict[str, int]:
    """Empty once the model is edited, since its files then no longer describe it."""
    if is_modified(model):
        return {}
    source = source_of(model)
    parts: dict[Path, str] = {}
    if source.folder:
        for name in source.side_files:
            parts[source.folder / name] = "assets" if name.parts[0] == "assets" else "other files"
    if source.checkpoint:
        parts |= dict.fromkeys(bundle.files(source.checkpoint), "checkpoint")
    if source.file:
        parts[source.file] = "graph"
    sizes: Counter[str] = Counter()
    for file, part in parts.items():
        if file.is_file():
            sizes[part] += file.stat().st_size
    return dict(sizes.most_common())


def _ranked(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])))


def _find(model: Model, *op_names: str) -> Iterator[Node]:
    return (node for graph in model.graphs for node in graph.find(*op_names))


def entries_of(model: Model) -> dict[str, ServedSignature]:
    """The signatures, and under an empty name the declared inputs and outputs."""

    def tensors(values: Sequence[Value]) -> dict[str, ServedTensor]:
        return {v.name: ServedTensor((v.name,), v.dtype or DType.INVALID, v.shape) for v in values}

    entries = served_signatures(model)
    outputs = tensors(model.outputs)
    for node in model.targets:
        outputs[node.name] = ServedTensor((node.name,), DType.INVALID, Shape(), "no tensor")
    if model.inputs or outputs:
        entries[""] = ServedSignature(tensors(model.inputs), outputs)
    return entries


def entries_to_dicts(entries: Mapping[str, ServedSignature]) -> list[dict[str, Any]]:
    def side(name: str, tensors: Mapping[str, ServedTensor]) -> list[dict[str, Any]]:
        return [
            {"key": name and key, **type_to_dict(t.dtype, t.shape), "tensors": list(t.names)}
            for key, t in tensors.items()
        ]

    return [
        {"signature": name, "inputs": side(name, e.inputs), "outputs": side(name, e.outputs)}
        for name, e in entries.items()
    ]


def _control_flow(model: Model, op_counts: dict[str, int]) -> dict[str, int]:
    def count(op_names: Iterable[str]) -> int:
        return sum(op_counts.get(op, 0) for op in op_names)

    frames = {(n.graph, str(n.attrs.get("frame_name"))) for n in _find(model, *ops.ENTERS)}
    switches = (node for node in _find(model, *ops.SWITCHES) if len(node.inputs) > 1)
    predicates = {_origin(node.inputs[1]) for node in switches}
    counts = {
        "If": count(ops.IFS),
        "Case": count(ops.CASES),
        "While": count(ops.WHILES),
        "TF1 loop": len(frames),
        "TF1 branch condition": sum(value.node.op != "LoopCond" for value in predicates),
    }
    return {name: number for name, number in counts.items() if number}


def _origin(predicate: Value) -> Value:
    """`tf.cond` reads its predicate both directly and through an Identity."""
    node = predicate.node
    return node.inputs[0] if node.op == "Identity" and node.inputs else predicate


def _xla_role(node: Node) -> str | None:
    if node.op == "XlaCallModule":
        return node.op
    return "compiled call" if node.attrs.get(MUST_COMPILE) is True else None


def _variable(node: Node) -> Weight:
    dtype, shape = node.attrs.get("dtype"), node.attrs.get("shape")
    dtype = dtype if isinstance(dtype, DType) else DType.INVALID
    shape = shape if isinstance(shape, Shape) else Shape()
    elements = shape.size or 0
    size = elements * dtype.numpy.itemsize if dtype.numpy else 0
    return Weight(name=_place(node), type=f"{dtype}{shape}", elements=elements, bytes=size)


def _constant(node: Node) -> Weight:
    tensor = node.attrs.get("value")
    described = f"{tensor.dtype}{Shape(tensor.shape)}" if isinstance(tensor, Tensor) else "?"
    elements = tensor.size if isinstance(tensor, Tensor) else 0
    return Weight(name=_place(node), type=described, elements=elements, bytes=serialized_size(node))


def _place(node: Node) -> str:
    return f"{node.name} in {node.graph.name}" if isinstance(node.graph, Function) else node.name
