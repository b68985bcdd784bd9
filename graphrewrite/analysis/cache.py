"""Analyses that are kept from pass to pass, and brought up to date with the edits in between."""

from __future__ import annotations

from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.shapes import Shapes
from graphrewrite.ir.core.module import watch
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model


class Analyses:
    """Ask again after each edit: what these methods return knows nothing of later ones."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._shapes: dict[bool, tuple[Shapes, Changes[Node]]] = {}

    def shapes(self, *, trust_batch_size: bool = False) -> Shapes:
        shapes, changes = self._shapes.get(trust_batch_size, (None, None))
        if shapes is None or changes:
            if shapes is None or changes is None or not shapes.follow(changes):
                shapes = Shapes(self._model, trust_batch_size=trust_batch_size)
            self._shapes[trust_batch_size] = shapes, watch(self._model)
        return shapes

    def effects(self) -> Effects:
        return Effects.of(self._model)
