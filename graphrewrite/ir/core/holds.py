"""What a node name that is stored outside the edge list requires of edits."""

from __future__ import annotations

import enum


class Hold(enum.IntEnum):
    WEAK = enum.auto()
    """Follows a rename, and goes when the node goes."""
    MEMBER = enum.auto()
    """As WEAK, and copies and replacements join too. For TF1 control flow contexts."""
    FOLLOW = enum.auto()
    """Follows a rename or a replacement, and keeps the node from being removed."""
    PIN = enum.auto()
    """The name is known outside the model, or to a loader, and must survive."""


class Holder(enum.Enum):
    """What stores a name. The value describes it in a message, with any key filled in."""

    DECLARED_INPUTS = "the list of inputs"
    DECLARED_OUTPUTS = "the list of outputs"
    SIGNATURE = "the signature '{key}'"
    COLLECTION = "the collection '{key}'"
    SAVER = "the saver"
    ASSET = "an asset"
    OBJECT_GRAPH = "the object graph"
    CUSTOM_GRADIENT = "a custom gradient"
    FUNCTION_ATTR = "a function's attribute"
