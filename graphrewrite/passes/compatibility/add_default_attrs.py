from __future__ import annotations

from dataclasses import dataclass

from graphrewrite.ir.edits.default_attrs import add_defaults
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import ModelPass
from graphrewrite.pipeline.context import Context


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
