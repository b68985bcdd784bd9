"""How a name that is stored outside the edge list holds on to its node."""

from __future__ import annotations

import enum


class Hold(enum.IntEnum):
    WEAK = enum.auto()
    """Follows a rename, and goes when the node goes."""
    MEMBER = enum.auto()
    """Weak, and also takes in the node's copies and replacements: a TF1 control flow context."""
    FOLLOW = enum.auto()
    """Follows a rename or a replacement, and keeps the node from being removed."""
    PIN = enum.auto()
    """The name is known outside the model, or to a loader, and must survive."""
