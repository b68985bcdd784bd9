"""Nodes as small messages of their own, for TensorFlow to infer shapes from or to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class SubgraphDef:
    """Some nodes as a GraphDef, in which whatever they read from outside is a placeholder."""

    graph_def: Proto
    inputs: dict[Value, str]
    outputs: dict[Value, str]


def export_nodes(nodes: Sequence[Node]) -> SubgraphDef:
    """Exports nodes of registered ops, producers first, without devices and control edges."""
    graph_def = schema.GraphDef()
    graph_def.versions.producer = nodes[0]._graph._model._graph_def.versions.producer
    inputs: dict[Value, str] = {}
    outputs: dict[Value, str] = {}
    for position, node in enumerate(nodes):
        for value in node._inputs:
            if value not in outputs and value not in inputs:
                source = graph_def.node.add(name=f"input_{len(inputs)}", op="Placeholder")
                source.attr["dtype"].type = value.dtype or DType.INVALID
                inputs[value] = f"{source.name}:0"
        proto = bare_node(node)
        proto.name = f"node_{position}"
        proto.input[:] = [outputs.get(value) or inputs[value] for value in node._inputs]
        graph_def.node.append(proto)
        outputs.update({value: f"{proto.name}:{value._index}" for value in node.outputs})
    return SubgraphDef(graph_def, inputs, outputs)


def bare_node(node: Node) -> Proto:
    """A NodeDef with the op and its attributes alone, defaults included and annotations not."""
    stored = {name: attr for name, attr in node._proto.attr.items() if not name.startswith("_")}
    return schema.NodeDef(op=node._op, attr={**node._attr_defaults(), **stored})
