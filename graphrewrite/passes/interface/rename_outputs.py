from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.passes.interface._rename_keys import rename_keys


@dataclass(frozen=True, kw_only=True)
class RenameOutputs(ModelPass):
    """Renames outputs: keys in signatures, and nodes in a bare graph.

    A key is renamed in every signature that has it, and its tensor keeps its name. All are renamed
    at once, so two can swap. In a bare graph, an output whose node has several outputs or must
    keep its name gets an Identity with the new one.

    TensorFlow Serving's REST API writes a string in base64 only if its key ends in `_bytes`, so
    there is a warning where that changes.

    Options:
        mapping: The new name for each old one, as in `{'output_0': 'scores'}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    mapping: Mapping[str, str]

    def run(self, model: Model, ctx: Context) -> None:
        rename_keys(model, "outputs", self.mapping, ctx)
