"""The nodes that a fusion can reach, once Grappler has moved or dropped those between."""

from __future__ import annotations

from collections.abc import Container, Iterator

from graphrewrite import ops
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import KEPT_BY_GRAPPLER

# Grappler may turn the others into a Mul.
SCALES = frozenset({"Mul", "RealDiv", "Div"})
MAY_VANISH = SCALES | ops.PASS_THROUGH | {"Cast", "Reshape"}


def only_uses(value: Value, through: Container[str] = MAY_VANISH) -> Iterator[tuple[Node, int]]:
    """The only use of the value, then that of its reader's result if the op is among `through`.

    It always goes on through an addition of zeros, which Grappler removes.
    """
    while value.use_count == 1:
        ((reader, slot),) = value.uses
        if not reader.is_well_formed or reader.attrs.get(KEPT_BY_GRAPPLER):
            return
        yield reader, slot
        if reader.op not in through and not _adds_zeros(reader):
            return
        value = reader.outputs[0]


def _adds_zeros(node: Node) -> bool:
    return node.op in ops.SUMS and any(value.is_filled_with(0) for value in node.inputs)
