"""One entry of a frozen model as a GraphDef of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from graphrewrite import ops
from graphrewrite.execution.staging.interface import Entry, EntryTensor
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.serde.complete import for_files
from graphrewrite.ir.serde.convert_kind import converted_message
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import legal_name, split_tensor_name
from graphrewrite.loaders.loading import from_proto
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.compatibility.default_attrs import AddDefaultAttrs
from graphrewrite.passes.interface.rename_inputs import RenameInputs
from graphrewrite.passes.interface.rename_outputs import RenameOutputs
from graphrewrite.pipeline.runner import run_pipeline


class FrozenGraph(NamedTuple):
    """A serialized GraphDef, and the name of the node for each input and output of the entry."""

    content: bytes
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def frozen_graph(model: Model, entry: Entry) -> FrozenGraph:
    """Only what `entry` runs, producers first, with a signature's keys as the names of nodes."""
    inputs, outputs = _node_names(entry.inputs), _node_names(entry.outputs)
    outputs |= {tensor: inputs[tensor] for tensor in outputs if tensor in inputs}
    message = converted_message(for_files(model, "graph_def"), "graph_def")
    frozen = from_proto(message, inputs=list(inputs), outputs=list(outputs))
    run_pipeline(frozen, [Prune(), AddDefaultAttrs()])
    for name in (*inputs.values(), *outputs.values()):
        if name in frozen.graph and not frozen.graph[name].is_pinned:
            _move_aside(frozen.graph[name])
    computed = {tensor: name for tensor, name in outputs.items() if tensor not in inputs}
    run_pipeline(frozen, [RenameInputs(mapping=inputs), RenameOutputs(mapping=computed)])
    for name in computed.values():
        _keep_name_in_opencv(frozen.graph[name])
    return _with_names(frozen, entry, inputs, outputs)


def unchanged_graph(model: Model, entry: Entry) -> FrozenGraph:
    """A bare graph as it is, but for the order of its nodes."""
    return _with_names(model, entry, _node_names(entry.inputs), _node_names(entry.outputs))


def _with_names(
    model: Model, entry: Entry, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> FrozenGraph:
    position = {node.name: index for index, node in enumerate(model.graph.sorted())}
    message = model.to_proto()
    message.node.sort(key=lambda node: position[node.name])
    return FrozenGraph(
        message.SerializeToString(deterministic=True),
        {key: inputs[port.address.tensor] for key, port in entry.inputs.items()},
        {key: outputs[port.address.tensor] for key, port in entry.outputs.items()},
    )


def _node_names(ports: Mapping[str, EntryTensor]) -> dict[str, str]:
    """For each tensor, its key as the name of a node. In a bare graph the key is `node:0`."""

    def name(key: str) -> str:
        node, index = split_tensor_name(key)
        return legal_name(key if index else node)

    return {port.address.tensor: name(key) for key, port in ports.items()}


def _keep_name_in_opencv(output: Node) -> None:
    """OpenCV drops an Identity and merges a bias into the layer before it, name and all.

    So such an output becomes a product with 1, which is a layer of its own.
    """
    is_dropped = output.op in {"Identity"} | ops.BIAS_ADDS | ops.ADDS
    if is_dropped and output.outputs[0].dtype is DType.FLOAT32:
        is_identity = output.op == "Identity"
        value = output.inputs[0] if is_identity else output.graph.copy([output])[output].outputs[0]
        output.become("Mul", [value, Builder(output).constant(1, DType.FLOAT32)])


def _move_aside(node: Node) -> None:
    name = node.name
    while name in node.graph:
        name += "_"
    node.name = name
