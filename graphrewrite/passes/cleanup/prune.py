from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Context, Model, ModelPass
from graphrewrite.transforms.unused_operands import prune


@dataclass(frozen=True, kw_only=True)
class Prune(ModelPass):
    """Removes the nodes, functions, arguments and results that nothing needs.

    Everything that the model names stays, with what it depends on: signatures, inputs and outputs,
    initializers, assets, the saver, collections and the object graph. So the model stays trainable;
    `freeze_variables` is what drops training state. In a bare GraphDef, which has nowhere to name
    them, the initializers of the tables, iterators and variables that stay are kept too.

    A call, If, Case or While whose functions serve it alone loses the arguments that they do not
    read and the results that nothing reads. A loop keeps its first two variables, which its
    gradient relies on. No effect inside a function is lost.
    """

    def run(self, model: Model, ctx: Context) -> None:
        if dropped := prune(model):
            ctx.count("arguments and results", dropped)
