"""Passes that spell out, or leave out, the attributes that have their default."""

from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass
from graphrewrite.ir.serde import default_attrs


@dataclass(frozen=True, kw_only=True)
class AddDefaultAttrs(ModelPass):
    """Spells out attributes that were left out, for foreign parsers.

    A TF2 export omits every attribute that has its default, which a parser without TensorFlow's op
    registry cannot look up. This writes them back, in functions too. Where the model lists the
    definition that an op had at export, attributes that are newer than that stay out, so the
    model still loads where it did before.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if count := default_attrs.add_defaults(model):
            ctx.count("attributes", count)


@dataclass(frozen=True, kw_only=True)
class StripDefaultAttrs(ModelPass):
    """Leaves out attributes that have their default, for older runtimes.

    A TensorFlow from before an attribute was added to an op rejects a node that spells it out.
    This removes each attribute that equals its default in the installed TensorFlow, in functions
    too. Ops that are not registered keep theirs.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if count := default_attrs.strip_defaults(model):
            ctx.count("attributes", count)
