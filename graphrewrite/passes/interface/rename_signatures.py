from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, UsageError
from graphrewrite.ir.metadata.signatures import INTERNAL_PREFIX
from graphrewrite.ir.saved_model.endpoints import rekey_signatures
from graphrewrite.passes.interface._rename_keys import renamed
from graphrewrite.passes.interface._shared import no_such


@dataclass(frozen=True, kw_only=True)
class RenameSignatures(ModelPass):
    """Gives signatures other keys.

    All are renamed at once, so two can swap. Tensor names and the loaded object's methods stay.

    Options:
        mapping: The new key for each old one, as in `{'predict': 'serving_default'}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    mapping: Mapping[str, str]

    def run(self, model: Model, ctx: Context) -> None:
        signatures = model.signatures
        for old, new in self.mapping.items():
            if old not in signatures:
                raise no_such("signature", old, signatures)
            if new.startswith(INTERNAL_PREFIX):
                raise UsageError(f"Keys that start with '{INTERNAL_PREFIX}' are TensorFlow's own.")
        renamed(signatures, self.mapping, "signatures")
        if changed := {old: new for old, new in self.mapping.items() if old != new}:
            rekey_signatures(model, changed)
