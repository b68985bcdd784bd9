from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, UsageError
from graphrewrite.ir.interprocedural.rewrite_devices import rewrite_devices
from graphrewrite.ir.types.devices import Device
from graphrewrite.passes.devices._device_option import given_device, parse_loosely

_DEVICES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class RemapDevices(ModelPass):
    """Moves what is placed on some devices to others.

    It reaches every device that `clear_devices` does, and those of Send, Recv and multi-device
    iterators. A key matches each device that agrees with it in the parts that it gives, however
    either is spelled, and the key that gives most parts wins. Those parts are exchanged for the
    value's, and the others stay: `{'GPU': 'CPU:0'}` turns `/job:w/gpu:1` into
    `/job:w/device:CPU:0`. A new type drops the index, and a new job the task. Each device is
    mapped once, so two can be swapped.

    Options:
        mapping: From old to new, such as {'GPU:1': 'GPU:0', '/job:ps': ''}.
    """

    mapping: Mapping[str, str]

    guarantee: ClassVar[Guarantee] = "edit"

    def __post_init__(self) -> None:
        keys: dict[Device, str] = {}
        for old, new in self.mapping.items():
            given_device(new)
            if not (key := given_device(old)):
                raise UsageError(f"'{old}' names no device. Place unplaced nodes with set_device.")
            if keys.setdefault(key, old) != old:
                raise UsageError(f"'{keys[key]}' and '{old}' are the same device.")

    def run(self, model: Model, ctx: Context) -> None:
        keys = {old: given_device(old) for old in self.mapping}
        most_specific_first = sorted(keys, key=lambda old: -len(_parts(keys[old])))
        seen: list[str] = []
        matched: set[str] = set()

        def remap(name: str) -> str:
            seen.append(name)
            device = parse_loosely(name) or Device()
            parts = _parts(device).items()
            matches = [old for old in most_specific_first if _parts(keys[old]).items() <= parts]
            if not matches:
                return name
            matched.update(matches)
            return str(_exchange(device, keys[matches[0]], given_device(self.mapping[matches[0]])))

        rewrite_devices(model, remap)
        present = ", ".join(sorted(seen)[:_DEVICES_SHOWN]) or "none"
        for old in keys:
            if old not in matched:
                ctx.warn(f"Nothing is placed on '{old}'. The model's devices are: {present}.")


def _parts(device: Device) -> dict[str, Any]:
    return {name: part for name, part in dataclasses.asdict(device).items() if part is not None}


def _exchange(device: Device, old: Device, new: Device) -> Device:
    going = set(_parts(old))
    if (old.type or new.type) and new.type != device.type:
        going.add("index")
    if old.job and not new.job:
        going |= {"replica", "task"}
    kept = {name: part for name, part in _parts(device).items() if name not in going}
    return Device(**kept | _parts(new))
