from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.transforms.freezing import freeze_variables


@dataclass(frozen=True, kw_only=True)
class FreezeVariables(ModelPass):
    """Turns variables that nothing writes into constants, and drops training.

    First it drops what no signature, output or initializer needs: training ops, optimizer state,
    custom gradients, collections and the means to save. The object graph is rebuilt, so only
    signatures and Keras's endpoints remain callable. Then each ref or resource variable that is
    only read becomes a Const with its value from the checkpoint, also where its handle goes through
    calls, branches and loops.

    A variable stays, and is still restored, if a signature or an initializer writes it or one of
    its aliases, or if its handle reaches a dataset, an unknown op or an output. So do mutable
    tables. In a MetaGraph without a checkpoint every variable stays, with its initializer.

    The constants must fit into protobuf's 2 GiB unless `store_weights` follows.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        freeze_variables(model, ctx)
