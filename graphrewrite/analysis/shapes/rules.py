"""What is known of one node's outputs, given what is known of its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import input_slots, recorded_variable, registered_op
from graphrewrite.ir.saved_model.resources import ResourceId, resource_id
from graphrewrite.ir.serde.subgraph_def import bare_node
from graphrewrite.ir.types import op_defs
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.runtime import shape_functions
from graphrewrite.runtime.shape_functions import Operand

MAX_ELEMENTS = 64
"""Integer tensors up to this size may be shapes, so their elements are followed."""

_INDEX_LIMITS = {DType.INT32: 2**31, DType.INT64: 2**63}
_KEEP_THEIR_INPUT = ops.PASS_THROUGH | ops.V1_ROUTERS | {"LoopCond"}
_FIRST = slice(1)
# Ops that only rearrange elements, with the inputs from which they take them.
_MOVERS = {
    **dict.fromkeys(("StridedSlice", "Slice", "Gather", "GatherV2", "Unpack", "SplitV"), _FIRST),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims", "ReverseV2", "Tile", "Cast"), _FIRST),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
    "Concat": slice(1, None),
    "Split": slice(1, None),
}
# Their kernels return what the list holds, without checking it against `element_shape`.
_UNCHECKED = frozenset({"TensorListGetItem", "TensorListPopBack"})


class Fact(NamedTuple):
    """What holds for a tensor on every run."""

    shape: Shape = Shape()
    elements: tuple[int | None, ...] | None = None  # Flat; None where one is not known.
    variable: tuple[DType, Shape] | None = None  # What a resource handle points to.

    def join(self, other: Fact) -> Fact:
        """What holds for a tensor that may be either."""
        if self == other:
            return self
        elements = None
        if self.shape == other.shape:
            elements = _informative(_common(self.elements, other.elements))
        variable = self.variable if self.variable == other.variable else None
        return Fact(Shape(_common(self.shape.dims, other.shape.dims)), elements, variable)


UNKNOWN = Fact()


class ShapeRules:
    """The rules for every node but calls and Merges. A missing output is an unknown one."""

    def __init__(self, *, trust_batch_size: bool) -> None:
        self._trust_batch_size = trust_batch_size
        self.reshaped_variables: set[ResourceId] = set()
        self._functions = shape_functions.shared()
        self.rejections: dict[Node, str] = {}

    def apply(self, node: Node, inputs: Sequence[Fact]) -> Sequence[Fact]:
        if node.can_be_fed:
            return _fed(node, inputs, trust_batch_size=self._trust_batch_size)
        if node.op == "Const":
            return _constant(node)
        if node.op in _KEEP_THEIR_INPUT:
            return list(inputs[:1]) * len(node.outputs)
        if node.op == "IdentityN":
            return inputs
        if node.op in ops.SHAPE_READERS:
            return [_read_shape(node.op, *pair) for pair in zip(inputs, node.outputs, strict=False)]
        if node.op == "VarHandleOp":
            is_reshaped = resource_id(node) in self.reshaped_variables
            variable = recorded_variable(node.outputs[0])
            if variable and is_reshaped:
                variable = variable[0], Shape()
            return [Fact(Shape(()), variable=variable)]
        if node.op in ops.REF_VARIABLES:
            return _ref_variable(node)
        if node.op == "LookupTableFindV2" and _reads_scalars(node):
            return [Fact(inputs[1].shape)]
        return self._ask_tensorflow(node, inputs) if _has_sound_shape_function(node) else ()

    def _ask_tensorflow(self, node: Node, inputs: Sequence[Fact]) -> list[Fact]:
        operands = list(map(_operand, input_slots(node) or (), inputs))
        answer = self._functions.infer(bare_node(node), operands)
        self.rejections.pop(node, None)
        if answer.rejection is not None:
            self.rejections[node] = answer.rejection
        facts = [Fact(Shape(dims)) for dims in answer.dims]
        if facts and node.is_pure and all(map(_is_followed, node.outputs, facts)):
            return self._with_elements(node, operands, facts)
        return facts

    def _with_elements(self, node: Node, operands: list[Operand], facts: list[Fact]) -> list[Fact]:
        gaps = [i for i, o in enumerate(operands) if o.elements is None or None in o.elements]
        moved = range(len(operands))[_MOVERS.get(node.op, slice(0))]
        sizes = {index: Shape(operands[index].dims).size for index in gaps}
        for index, size in sizes.items():
            if index not in moved or size is None or size > MAX_ELEMENTS:
                return facts
        if any(operand.dtype not in _INDEX_LIMITS for operand in operands):
            return facts
        if gaps and not any(operands[index].elements for index in moved):
            return facts
        # An element that comes out the same whatever fills the gaps did not come from a gap.
        runs = []
        for filler in (0, 1):
            filled = list(operands)
            for index, size in sizes.items():
                elements = operands[index].elements or (None,) * (size or 0)
                elements = tuple(filler if item is None else item for item in elements)
                filled[index] = operands[index]._replace(elements=elements)
            runs.append(self._functions.evaluate(bare_node(node), filled))
        found = [_informative(_common(*pair)) for pair in zip(*runs, strict=False)]
        return [Fact(f.shape, items) for f, items in zip(facts, found, strict=False)] or facts


def _fed(node: Node, inputs: Sequence[Fact], *, trust_batch_size: bool) -> list[Fact]:
    if node.op not in ops.PLACEHOLDERS or not isinstance(node.attrs.stored().get("shape"), Shape):
        return []
    dims = node.outputs[0].shape.dims
    is_batched = dims and dims[0] == 1 and not trust_batch_size
    declared = Fact(Shape([None, *dims[1:]] if dims and is_batched else dims))
    return [declared.join(inputs[0]) if inputs else declared]


def _constant(node: Node) -> list[Fact]:
    tensor = node.attrs.get("value")
    if not isinstance(tensor, Tensor):
        return []
    fact = Fact(Shape(tensor.shape))
    if _is_followed(node.outputs[0], fact) and tensor.dtype in _INDEX_LIMITS:
        with contextlib.suppress(EditError):
            fact = fact._replace(elements=tuple(tensor.numpy().reshape(-1).tolist()))
    return [fact]


def _ref_variable(node: Node) -> list[Fact]:
    def ref_readers(current: Node) -> list[Node]:
        return [reader for value in current.outputs if value.is_ref for reader in value.consumers]

    shape = node.attrs.get("shape")
    assignments = (n for n in ancestors([node], ref_readers) if n.op == "Assign")
    if not isinstance(shape, Shape) or not all(n.attrs["validate_shape"] for n in assignments):
        return []
    # The old Variable op wrote an unknown shape as that of a scalar.
    return [] if node.op == "Variable" and shape.rank == 0 else [Fact(shape)]


def _reads_scalars(find: Node) -> bool:
    """Whether a lookup is in a table with one scalar for each key."""
    table = find.inputs[0].source.node if len(find.inputs) == 3 else None
    return table is not None and table.op == "HashTableV2" and not table.can_be_fed


def _read_shape(op: str, fact: Fact, output: Value) -> Fact:
    shape = fact.shape
    limit = _INDEX_LIMITS.get(output.dtype or DType.INVALID, 0)
    found = {"Rank": (shape.rank,), "Size": (shape.size,)}.get(op, shape.dims)
    if found is None or len(found) > MAX_ELEMENTS:
        return Fact(Shape([shape.rank]))
    elements = tuple(item if item is not None and item < limit else None for item in found)
    return Fact(Shape(() if op in ("Rank", "Size") else [shape.rank]), _informative(elements))


def _has_sound_shape_function(node: Node) -> bool:
    op = registered_op(node)
    if op is None or op.takes_functions or node.op in _UNCHECKED or not node.outputs:
        return False
    if input_slots(node) is None:
        return False
    # Queues, iterators and the like repeat the shapes in their attributes, true or not.
    return op.is_pure or not any("shape" in kind for kind in op.attr_kinds.values())


def _operand(slot: op_defs.Slot, fact: Fact) -> Operand:
    if fact.variable:
        return Operand(int(fact.variable[0]), fact.variable[1].dims, source="VarHandleOp")
    if slot.is_ref:
        return Operand(int(slot.dtype or 0), fact.shape.dims, source="VariableV2")
    return Operand(int(slot.dtype or 0), fact.shape.dims, fact.elements)


def _is_followed(value: Value, fact: Fact) -> bool:
    size = fact.shape.size
    return value.dtype in _INDEX_LIMITS and size is not None and size <= MAX_ELEMENTS


def _common(
    ours: tuple[int | None, ...] | None, theirs: tuple[int | None, ...] | None
) -> tuple[int | None, ...] | None:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return None
    return tuple(a if a == b else None for a, b in zip(ours, theirs, strict=True))


def _informative(elements: tuple[int | None, ...] | None) -> tuple[int | None, ...] | None:
    return None if elements and all(item is None for item in elements) else elements
