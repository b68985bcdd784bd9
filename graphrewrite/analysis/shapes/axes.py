"""What a node does to each axis of its operands."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["parallel", "reduced", "windowed", "indexed"]


class Label(NamedTuple):
    """The label of an axis. Only compare it with others of the same node."""

    kind: Kind
    name: Hashable


@dataclass(frozen=True)
class Axes:
    """One label for each axis of a node's inputs and outputs, as in an Einsum.

    | Kind | A position of the results along such an axis depends on |
    |---|---|
    | `parallel` | The same position of the operands, and in the same way as any other does |
    | `reduced` | All positions. If a result has the label too, as in Softmax, it has that size |
    | `windowed` | Some neighbouring positions, as in a convolution or a Pad |
    | `indexed` | Positions that are picked, joined or repeated |

    The axes that a Reshape merges or splits share one `indexed` label.
    """

    inputs: tuple[tuple[Label, ...], ...]
    """The labels of each input. One that holds parameters, such as an axis, is `reduced`."""
    outputs: tuple[tuple[Label, ...], ...]
    """The labels of each output."""
    broadcasts: bool = False
    """Whether an operand's parallel axis of unknown size may turn out to be 1, and be repeated.
    One that is known to be repeated has a label of its own."""

    def kind(self, label: Label) -> Kind:
        """`parallel`, `reduced`, `windowed` or `indexed`."""
        return label.kind

    def forward(self, slot: int, axis: int) -> int | None:
        """The axis of the first result that an axis of an input becomes, if it is parallel."""
        label = self.inputs[slot][axis]
        return (
            self.outputs[0].index(label)
            if label.kind == "parallel" and label in self.outputs[0]
            else None
        )

    def backward(self, axis: int) -> dict[int, int]:
        """By input slot, the axes that are parallel to an axis of the first result."""
        label = self.outputs[0][axis]
        operands = enumerate(self.inputs if label.kind == "parallel" else ())
        return {slot: labels.index(label) for slot, labels in operands if label in labels}
