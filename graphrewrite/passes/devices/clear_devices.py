from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass
from graphrewrite.ir.interprocedural.rewrite_devices import rewrite_devices


@dataclass(frozen=True, kw_only=True)
class ClearDevices(ModelPass):
    """Removes every device, so that TensorFlow places the model afresh.

    Requested and assigned devices go from the top graph and from all functions, and so do a
    variable's allowed devices and the devices that the object graph records for variables and
    tables. Colocation names no device, and stays. A Send, Recv or multi-device iterator cannot do
    without the devices in its attributes; change those with `remap_devices`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, model: Model, ctx: Context) -> None:
        for node in rewrite_devices(model, lambda device: ""):
            ctx.skip(node, "its op needs the devices in its attributes; use remap_devices")
