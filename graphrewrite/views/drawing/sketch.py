"""What a drawing shows, as plain data that outlives edits to the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import called_functions
from graphrewrite.ir.query.printer import format_attr
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor, is_lazy
from graphrewrite.ops import ARGUMENT
from graphrewrite.views.summary import device_name, type_of

Role = Literal["op", "auxiliary", "constant", "variable", "port", "control", "group"]
EdgeKind = Literal["data", "control", "back"]
Mark = Literal["", "added", "removed", "changed", "focus"]

_AUXILIARY_OPS = ("Identity", "IdentityN", "NoOp", "ReadVariableOp")
_CONTROL = ops.V1_CONTROL_FLOW | ops.IFS | ops.CASES | ops.WHILES
_ELEMENTS_SHOWN = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Box:
    kind: Literal["function", "control", "xla", "scope"]
    title: str
    detail: str = ""
    name: str = ""  # Of the node that it stands for, whose scopes it is collapsed with.
    parent: Box | None = None


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Vertex:
    role: Role
    title: str
    name: str = ""
    detail: str = ""
    prefix: str = ""  # What comes before the name in an address.
    device: str = ""
    box: Box | None = None
    mark: Mark = ""
    hidden_edges: int = 0


class Edge(NamedTuple):
    source: Vertex
    target: Vertex
    kind: EdgeKind = "data"
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Sketch:
    vertices: list[Vertex]
    """Producers first, as far as loops allow."""
    edges: list[Edge]
    caption: str = ""

    def showing(self, kept: Iterable[Vertex], *, focus: Vertex | None = None) -> Sketch:
        """Only some vertices, each with the number of its edges that lead elsewhere."""
        hidden = dict.fromkeys(kept, 0)
        for source, target, *_ in self.edges:
            if (source in hidden) != (target in hidden):
                hidden[source if source in hidden else target] += 1
        new = {
            v: replace(v, hidden_edges=hidden[v], mark="focus" if v is focus else v.mark)
            for v in self.vertices
            if v in hidden
        }
        inside = (edge for edge in self.edges if edge.source in new and edge.target in new)
        edges = [e._replace(source=new[e.source], target=new[e.target]) for e in inside]
        return replace(self, vertices=list(new.values()), edges=edges)


def vertex_of(node: Node, *, box: Box | None = None, prefix: str = "") -> Vertex:
    role, detail = _role_and_detail(node)
    return Vertex(
        role=role,
        title="argument" if node.op == ARGUMENT else node.op,
        name=node.name,
        detail=detail,
        prefix=prefix,
        device=device_name(node),
        box=box,
    )


def short_name(function: str) -> str:
    return function.removeprefix("__inference_")


def edge_label(value: Value) -> str:
    if value.node.op in ("Switch", "RefSwitch") and value.index < 2:
        return ("false", "true")[value.index]
    return f":{value.index}" if value.index else ""


def edge_kind(value: Value) -> EdgeKind:
    return "back" if value.node.op in ops.NEXT_ITERATIONS else "data"


def boxes_around(box: Box | None) -> Iterator[Box]:
    """From the inside out."""
    while box is not None:
        yield box
        box = box.parent


def _role_and_detail(node: Node) -> tuple[Role, str]:
    if node.op == "Const":
        return "constant", _describe_constant(node.attrs.get("value"))
    if node.op in ops.VARIABLES:
        return "variable", f"{node.attrs.get('dtype', '?')}{node.attrs.get('shape', Shape())}"
    if node.op in (*ops.PLACEHOLDERS, ARGUMENT):
        return "port", "".join(map(type_of, node.outputs[:1]))
    if node.op in _AUXILIARY_OPS:
        return "auxiliary", ""
    callees = ", ".join(short_name(name) for name in called_functions(node) if name != node.op)
    return "control" if node.op in _CONTROL else "op", callees


def _describe_constant(tensor: object) -> str:
    if not isinstance(tensor, Tensor):
        return ""
    if tensor.size <= _ELEMENTS_SHOWN and tensor.dtype is not DType.STRING and not is_lazy(tensor):
        try:
            return format_attr(tensor.numpy().tolist())
        except EditError:
            pass
    return f"{tensor.dtype}{Shape(tensor.shape)}"
