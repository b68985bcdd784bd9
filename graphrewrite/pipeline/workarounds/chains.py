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
    """The only use of the value, then that of its reader's result if the op is among `through`."""
    while value.use_count == 1:
        ((reader, slot),) = value.uses
        if not reader.is_well_formed or reader.attrs.get(KEPT_BY_GRAPPLER):
            return
        yield reader, slot
        if reader.op not in through:
            return
        value = reader.outputs[0]
