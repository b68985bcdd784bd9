from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass
from graphrewrite.ir.object_graph.carry_over import restore_captured_state
from graphrewrite.ir.saved_model.repair import add_implied_setup


@dataclass(frozen=True, kw_only=True)
class RepairVariables(ModelPass):
    """Makes a model that only `tf.saved_model.load` can run work in TF Serving and a Session too.

    A Keras 3 model written by `tf.saved_model.save`, and any model saved without a saver, has
    variables or tables that only the object graph restores. The pass has the saver restore them
    from the same checkpoint entries. It also names anonymous tables, and gives a TF1 model the
    saver or the main op that only Python makes up. Nothing else changes. `serve` and `portable` do
    all this themselves.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if count := restore_captured_state(model) + add_implied_setup(model):
            ctx.count("variables and tables repaired", count)
