from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.passes.interface._rename_keys import rename_keys


@dataclass(frozen=True, kw_only=True)
class RenameInputs(ModelPass):
    """Renames inputs: keys in signatures, and nodes in a bare graph.

    A key is renamed in every signature that has it, and its tensor keeps its name. All are renamed
    at once, so two can swap. The loaded object's methods keep their parameters. The warm-up
    requests get the new keys.

    Options:
        mapping: The new name for each old one, as in `{'keras_tensor': 'image'}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    mapping: Mapping[str, str]

    def run(self, model: Model, ctx: Context) -> None:
        rename_keys(model, "inputs", self.mapping, ctx)
