"""The tensors that flow along edges."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphrewrite.errors import EditError
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.op_defs import Slot
from graphrewrite.ir.types.shapes import Shape, read_shape
from graphrewrite.ir.types.tensors import Tensor

if TYPE_CHECKING:
    from graphrewrite.ir.core.node import Node

# Before this GraphDef version, a Placeholder's scalar shape meant an unknown one.
_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22


class Value:
    """One output of a node. A function's argument is the output of its `_Arg` node."""

    __slots__ = ("_index", "_node", "_port", "_uses")
    __match_args__ = ("node", "index")

    def __init__(self, node: Node, index: int, port: str | None = None) -> None:
        self._node = node
        self._index = index
        self._port = port  # How a body spelled an output that no definition explains.
        self._uses: dict[tuple[Node, int], None] = {}

    def __repr__(self) -> str:
        return f"<Value {self.name}>"

    @property
    def node(self) -> Node:
        return self._node

    @property
    def index(self) -> int:
        return self._index

    @property
    def name(self) -> str:
        """The tensor's name, such as `dense/MatMul:0`."""
        return f"{self._node._name}:{self._index}"

    @property
    def dtype(self) -> DType | None:
        """The element type, unless the op is unknown."""
        slot = self._slot()
        return slot.dtype if slot else None

    @property
    def is_ref(self) -> bool:
        """Whether this is a TF1 reference to mutable memory."""
        slot = self._slot()
        return slot is not None and slot.is_ref

    @property
    def shape(self) -> Shape:
        """The shape that the model records for this tensor; nothing is inferred."""
        node = self._node
        if node._op == "Const" and (tensor := node._constant()):
            return Shape(tensor.shape)
        attrs = node._proto.attr
        if node._op.startswith("Placeholder") and "shape" in attrs:
            shape = read_shape(attrs["shape"].shape)
            producer = node._graph._model._graph_def.versions.producer
            is_legacy = producer < _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
            return Shape() if is_legacy and shape.rank == 0 else shape
        if "_output_shapes" in attrs and self._port is None:
            shapes = attrs["_output_shapes"].list.shape
            if self._index < len(shapes):
                return read_shape(shapes[self._index])
        return Shape()

    @property
    def constant(self) -> Tensor | None:
        """What this always is: the value of a Const, through Identity nodes, if none can be fed."""
        node = _behind_identities(self._node) if self._node._op == "Identity" else self._node
        return node._constant() if node._op == "Const" and not node.can_be_fed else None

    @property
    def uses(self) -> tuple[tuple[Node, int], ...]:
        """Each node that reads this value, with the position among its inputs."""
        return tuple(self._uses)

    @property
    def use_count(self) -> int:
        return len(self._uses)

    @property
    def consumers(self) -> tuple[Node, ...]:
        """The nodes that read this value, a function's `_Retval` nodes among them."""
        return tuple({node: None for node, _ in self._uses})

    def redirect(self, replacement: Value) -> None:
        """Makes every consumer read `replacement` instead, except for its own producer.

        This moves data edges and nothing else; `Graph.replace` is for getting rid of a node.
        """
        uses = [(node, slot) for node, slot in self._uses if node is not replacement._node]
        for node, slot in uses:
            node._check_input(slot, replacement)
        for node, slot in uses:
            node._rewire(slot, replacement)

    def _slot(self) -> Slot | None:
        slots = self._node._slots or self._node._output_slots()
        if slots is None or self._port is not None or self._index >= len(slots):
            return None
        return slots[self._index]

    def _check_stands_for(self, other: Value) -> None:
        ours, theirs = self.dtype, other.dtype
        if ours is not None and theirs is not None and ours != theirs:
            raise EditError(f"{self.name} is {ours} and cannot stand for the {theirs} {other.name}")


def _behind_identities(node: Node) -> Node:
    """Remembers where it got to, or the readers along one chain would take quadratic time."""
    shortcuts = node._graph._shortcuts
    path: dict[Node, None] = {}
    while node._op == "Identity" and len(node._inputs) == 1 and node not in path:
        if node.can_be_fed:
            break
        path[node] = None
        node = shortcuts.get(node) or node._inputs[0]._node
    shortcuts.update(dict.fromkeys(path, node))
    return node


def is_handle(value: Value) -> bool:
    """Whether a value gives access to mutable state: a TF1 reference or a resource handle."""
    slot = value._slot()
    return slot is not None and (slot.is_ref or slot.dtype is DType.RESOURCE)


def top_spelling(value: Value) -> str:
    name = value._node._name
    return f"{name}:{value._index}" if value._index else name
