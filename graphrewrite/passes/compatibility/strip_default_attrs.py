from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass
from graphrewrite.ir.serde.default_attrs import strip_defaults


@dataclass(frozen=True, kw_only=True)
class StripDefaultAttrs(ModelPass):
    """Leaves out attributes that have their default, for older runtimes.

    A TensorFlow from before an attribute was added to an op rejects a node that spells it out.
    This removes each attribute that equals its default in the installed TensorFlow, in functions
    too. Ops that are not registered keep theirs.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if count := strip_defaults(model):
            ctx.count("attributes", count)
