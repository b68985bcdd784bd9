"""Analyses that are kept from pass to pass, and brought up to date with the edits in between."""

from __future__ import annotations

from graphrewrite.analysis.algebra.formulas import Formulas
from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.shapes.dims import Dims
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.ir.core.module import watch
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.journal import Changes
from graphrewrite.ir.model import Model


class Analyses:
    """Ask again after each edit: what these methods return knows nothing of later ones."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._dims: dict[bool, tuple[Dims, Changes[Node]]] = {}

    def shapes(self, *, trust_batch_size: bool = False) -> Shapes:
        return self.dims(trust_batch_size=trust_batch_size).shapes

    def dims(self, *, trust_batch_size: bool = False) -> Dims:
        dims, changes = self._dims.get(trust_batch_size, (None, None))
        if dims is None or changes:
            if not (dims and changes and dims.follow(changes)):
                dims = Dims(Shapes(self._model, trust_batch_size=trust_batch_size))
            self._dims[trust_batch_size] = dims, watch(self._model)
        return dims

    def formulas(self) -> Formulas:
        return self._model._journal.cached(Formulas, lambda: Formulas(self.dims()))

    def effects(self) -> Effects:
        return Effects.of(self._model)
