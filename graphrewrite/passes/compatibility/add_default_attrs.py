from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass
from graphrewrite.ir.serde.default_attrs import add_defaults


@dataclass(frozen=True, kw_only=True)
class AddDefaultAttrs(ModelPass):
    """Spells out attributes that were left out, for foreign parsers.

    A TF2 export omits every attribute that has its default, which a parser without TensorFlow's op
    registry cannot look up. This writes them back, in functions too. Where the model lists the
    definition that an op had at export, attributes that are newer than that stay out, so the
    model still loads where it did before.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if count := add_defaults(model):
            ctx.count("attributes", count)
