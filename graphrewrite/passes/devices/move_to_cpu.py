from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.ir.interprocedural.rewrite_devices import rewrite_devices
from graphrewrite.ir.types.devices import parse_device


@dataclass(frozen=True, kw_only=True)
class MoveToCpu(ModelPass):
    """Moves what is placed on a GPU to the first CPU of the same task.

    That is where soft placement runs it on a host without a GPU. Afterwards the model needs no soft
    placement there, and its calls can be inlined.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        rewrite_devices(model, _on_cpu)


def _on_cpu(name: str) -> str:
    device = parse_device(name)
    if device is None or device.type not in ("GPU", "XLA_GPU"):
        return name
    return str(dataclasses.replace(device, type="CPU", index=0))
