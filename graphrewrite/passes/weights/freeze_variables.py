from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.freezing import freeze_variables


@dataclass(frozen=True, kw_only=True)
class FreezeVariables(ModelPass):
    """Turns variables that nothing writes into constants, and drops training.

    First it drops what no signature, output or initializer needs: training ops, optimizer state,
    custom gradients, collections, the means to save, and the object graph, so that only signatures
    remain callable. Then each ref or resource variable that is only read becomes a Const with its
    value from the checkpoint, also where its handle goes through calls, branches and loops.

    A variable stays, and is still restored, if a signature or an initializer writes it or one of
    its aliases, or if its handle reaches a dataset, an unknown op or an output. So do mutable
    tables. Without a checkpoint every variable stays, with its initializer. A TF2 export that has
    a signature without outputs needs its object graph, and is left as it is with a warning.

    The constants must fit into protobuf's 2 GiB unless `store_weights` follows.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        freeze_variables(model, ctx)
