"""Where cuDNN keeps each matrix and bias of an RNN in its one vector of parameters."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphrewrite import Builder, Value
from graphrewrite.passes.compatibility._rnn_loops import Weights


class Layout(NamedTuple):
    """First the input and recurrent matrix of each cell, then the two biases of each cell.

    A cell is one direction of one layer. A matrix has a row for each unit of each gate.
    """

    gates: int
    layers: int
    directions: int
    units: int
    features: int

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(map(math.prod, self._shapes(by_gate=False)))

    def split(self, b: Builder, params: Value, *, by_gate: bool) -> list[Value]:
        """All matrices, then all biases."""
        shapes = self._shapes(by_gate=by_gate)
        parts = b.SplitV(params, list(map(math.prod, shapes)), 0, num_split=len(shapes))
        return [b.Reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _shapes(self, *, by_gate: bool) -> list[list[int]]:
        parts, rows = (self.gates, self.units) if by_gate else (1, self.gates * self.units)
        widths = [self.features, *[self.units * self.directions] * (self.layers - 1)]
        columns = [size for width in widths for size in (width, self.units) * self.directions]
        matrices = [[rows, size] for size in columns for _ in range(parts)]
        return matrices + [[rows]] * len(matrices)


def read_weights(b: Builder, params: Value, layout: Layout) -> list[Weights]:
    """The weights of each cell."""
    parts = layout.split(b, params, by_gate=False)
    half = len(parts) // 2
    matrices, biases = [b.Transpose(part, [1, 0]) for part in parts[:half]], parts[half:]
    return [
        Weights(matrices[i], matrices[i + 1], biases[i], biases[i + 1], layout.units)
        for i in range(0, half, 2)
    ]
