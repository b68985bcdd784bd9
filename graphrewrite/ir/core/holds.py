"""How a name that is stored outside the edge list holds on to its node."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphrewrite.ir.core.node import Node


class Hold(enum.IntEnum):
    WEAK = enum.auto()
    """Follows a rename, and goes when the node goes."""
    MEMBER = enum.auto()
    """Weak, and also takes in the node's copies and replacements: a TF1 control flow context."""
    FOLLOW = enum.auto()
    """Follows a rename or a replacement, and keeps the node from being removed."""
    PIN = enum.auto()
    """The name is known outside the model, or to a loader, and must survive."""


@dataclass(eq=False)
class Reference:
    role: str  # Who holds the name, as in "the signature 'predict'".
    hold: Hold
    node: Node | None  # None once it is gone.
    index: int | None  # The output, where a tensor is named.
    is_fed: bool = False
    needs_const: bool = False

    @property
    def spelling(self) -> str | None:
        if self.node is None:
            return None
        return self.node.name if self.index is None else f"{self.node.name}:{self.index}"
