"""Devices as users write them in the options of a pass."""

from graphrewrite import UsageError
from graphrewrite.ir.types.devices import Device, parse_device


def parse_loosely(name: str) -> Device | None:
    """As `parse_device`, and also 'gpu' or 'GPU:1', which Python's `tf.device` takes."""
    if not name or name.startswith("/"):
        return parse_device(name)
    return parse_device(f"/{name}" if name.startswith("device:") else f"/device:{name.upper()}")


def given_device(name: str) -> Device:
    device = parse_loosely(name)
    if device is None:
        raise UsageError(f"'{name}' is not a device, such as 'GPU', 'CPU:0' or '/job:ps/task:1'.")
    return device
