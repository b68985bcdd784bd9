"""Nodes as small messages of their own, for TensorFlow to infer shapes from or to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphrewrite.ir.function import _handle_data
from graphrewrite.ir.node import Node
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_defs import Op, Slot
from graphrewrite.ir.types.shapes import Shape, read_shape
from graphrewrite.ir.typing_rules import mismatches
from graphrewrite.ir.value import Value
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class Excerpt:
    """Some nodes as a GraphDef, in which whatever they read from outside is a placeholder."""

    graph_def: Proto
    inputs: dict[Value, str]
    outputs: dict[Value, str]


def export_nodes(nodes: Sequence[Node]) -> Excerpt:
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
    return Excerpt(graph_def, inputs, outputs)


def bare_node(node: Node) -> Proto:
    """A NodeDef with the op and its attributes alone, defaults included and annotations not."""
    stored = {name: attr for name, attr in node._proto.attr.items() if not name.startswith("_")}
    return schema.NodeDef(op=node._op, attr={**node._attr_defaults(), **stored})


def registered_op(node: Node) -> Op | None:
    """The node's op, if the installed TensorFlow has it."""
    definition = node._definition()
    return definition if definition and definition.is_registered else None


def is_well_formed(node: Node) -> bool:
    """Whether a node has the inputs and attributes that its op needs."""
    op = node._definition()
    return op is not None and not any(mismatches(op, node._inputs, node._proto.attr))


def input_slots(node: Node) -> list[Slot] | None:
    """The types that a node's op takes, which are known even behind an unknown op."""
    slots = [slot for slot in node._input_slots() or () if slot.dtype]
    return slots if len(slots) == len(node._inputs) else None


def recorded_variable(handle: Value) -> tuple[DType, Shape] | None:
    """The dtype and shape that a VarHandleOp or an argument declares for its variable."""
    data = _handle_data(handle)
    return (DType(data[0].dtype), read_shape(data[0].shape)) if len(data) == 1 else None
