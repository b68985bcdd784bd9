"""The line-per-node form of a model, for people and for golden files."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from graphrewrite.errors import EditError
from graphrewrite.escaping import printable
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value, top_spelling
from graphrewrite.ir.types.attr_names import ASSIGNED_DEVICE, INPUT_SHAPES, OUTPUT_SHAPES
from graphrewrite.ir.types.attrs import AttrVariable, FunctionRef, decode
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor, is_lazy

_NOISE = (OUTPUT_SHAPES, INPUT_SHAPES, "config_proto", "_construction_context")
_MAX_ELEMENTS = 8
_MAX_CHARACTERS = 80


def format_model(model: Module) -> str:
    return "\n\n".join(map(format_graph, model.graphs)) + "\n"


def format_graph(graph: Graph) -> str:
    lines = [f"  {format_node(node)}" for node in graph.sorted()]
    if not isinstance(graph, Function):
        return "\n".join(["graph:", *lines])
    arguments = ", ".join(f"{v.node.name}: {_format_type(v)}" for v in graph.arguments)
    attrs = {name: value for name, value in graph.attrs.items() if name not in _NOISE}
    header = f"function {graph.name}({arguments}){_format_attrs(attrs)}:"
    returned = [*map(_format_input, graph.results), *(f"^{n.name}" for n in graph.control_outputs)]
    header = f"stateful {header}" if graph.is_stateful else header
    return "\n".join(
        [printable(header), *lines, printable(f"  return {', '.join(returned)}".rstrip())]
    )


def format_node(node: Node) -> str:
    """One line. It leaves out recorded shapes, defaults, and the types that the inputs imply."""
    hidden = {*_NOISE, ASSIGNED_DEVICE, "dtype" if node.op == "Const" else ""}
    defaults: Mapping[str, Any] = {}
    if op := node._definition():
        hidden.update(n for p in op.inputs for n in (p.type_attr, p.number_attr, p.type_list_attr))
        defaults = op.defaults
    attrs = {
        name: value
        for name, value in node.attrs.stored().items()
        if name not in hidden and (name not in defaults or value != decode(defaults[name]))
    }
    inputs = [*map(_format_input, node.inputs), *(f"^{n.name}" for n in node.control_inputs)]
    line = f"{node.name} = {node.op}({', '.join(inputs)}){_format_attrs(attrs)}"
    if node.requested_device:
        line += f" on {node.requested_device}"
    if node.assigned_device:
        line += f" assigned {node.assigned_device}"
    return printable(line)


def format_attr(value: Any) -> str:
    match value:
        case list():
            return f"[{', '.join(map(format_attr, value))}]"
        case str() | bytes():
            return repr(value[:_MAX_CHARACTERS]).removeprefix("b") + "..." * (
                len(value) > _MAX_CHARACTERS
            )
        case float():
            return f"{value:.7g}"
        case Tensor():
            return _format_tensor(value)
        case FunctionRef():
            return printable(f"@{value.name}{_format_attrs(value.attrs)}")
        case AttrVariable():
            return printable(f"${value.name}")
    return str(value)


def _format_attrs(attrs: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{name}={format_attr(value)}" for name, value in attrs.items())
    return f" {{{listed}}}" if listed else ""


def _format_input(value: Value) -> str:
    return top_spelling(value) if value._port is None else f"{value.node.name}:{value._port}"


def _format_type(value: Value) -> str:
    return f"{value.dtype or '?'}{'' if value.shape.dims is None else value.shape}"


def _format_tensor(tensor: Tensor) -> str:
    header = f"{tensor.dtype}{Shape(tensor.shape)}"
    if is_lazy(tensor):
        return f"{header} stored outside"
    if tensor.size <= _MAX_ELEMENTS:
        try:
            return f"{header} {format_attr(tensor.numpy().tolist())}"
        except EditError:
            pass
    return f"{header} #{hashlib.sha256(tensor._proto.SerializeToString()).hexdigest()[:8]}"
