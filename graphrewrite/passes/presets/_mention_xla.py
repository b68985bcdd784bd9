from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass


@dataclass(frozen=True, kw_only=True)
class MentionXla(ModelPass):
    """Warns if the signatures still need XLA, which TensorFlow Serving disables by default."""

    def run(self, model: Model, ctx: Context) -> None:
        # Slow to import, and listing the passes imports this module.
        from graphrewrite.execution.xla_use import XLA_FLAG, serves_with_xla

        if serves_with_xla(model):
            ctx.warn(f"The model needs XLA, so start TensorFlow Serving with {XLA_FLAG}.")
