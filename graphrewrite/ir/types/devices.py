"""Device names, by the grammar of TensorFlow's C++ runtime."""

from __future__ import annotations

import functools
import re
from dataclasses import astuple, dataclass
from typing import Any

from graphrewrite.errors import UsageError

_NAME = r"[A-Za-z][A-Za-z0-9_]*|\*"
_NUMBER = r"[0-9]{1,18}|\*"
_PART = re.compile(
    rf"/job:(?P<job>{_NAME})|/replica:(?P<replica>{_NUMBER})|/task:(?P<task>{_NUMBER})"
    rf"|/device:(?P<type>{_NAME})(?::(?P<index>{_NUMBER}))?"
    rf"|/(?P<short_type>cpu|CPU|gpu|GPU):(?P<short_index>{_NUMBER})"
)


@dataclass(frozen=True)
class Device:
    """A parsed device name. All spellings of one device are equal, and print alike."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    index: int | None = None

    def __bool__(self) -> bool:
        return bool(self._text)

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        address = {"job": self.job, "replica": self.replica, "task": self.task}
        text = "".join(f"/{key}:{part}" for key, part in address.items() if part is not None)
        if self.type is not None or self.index is not None:
            text += f"/device:{self.type or '*'}:{'*' if self.index is None else self.index}"
        return text

    @property
    def is_accelerator(self) -> bool:
        return self.type not in (None, "CPU")

    def completed_by(self, other: Device) -> Device:
        """This device, with what it leaves open taken from `other`."""
        parts = zip(astuple(self), astuple(other), strict=True)
        return Device(*(theirs if ours is None else ours for ours, theirs in parts))


@functools.lru_cache(maxsize=4096)
def parse_device(name: str) -> Device | None:
    """The device that `name` spells, or None if TensorFlow would reject it."""
    fields: dict[str, Any] = {}
    position = len(name) if name == "/" else 0
    while position < len(name):
        part = _PART.match(name, position)
        if part is None:
            return None
        position = part.end()
        if part["short_type"]:
            fields.update(type=part["short_type"].upper(), index=part["short_index"])
        elif part["type"]:
            fields.update(type=part["type"], index=part["index"] or "*")
        else:
            fields.update({key: text for key, text in part.groupdict().items() if text})
    named = {key: text for key, text in fields.items() if text != "*"}
    return Device(**{key: int(text) if text.isdigit() else text for key, text in named.items()})  # type: ignore[arg-type]


def parse_device_type(given: str) -> str:
    """The type that a user means by 'CPU', 'gpu' or '/device:GPU:0'."""
    device = parse_device(given if given.startswith("/") else f"/device:{given.upper()}")
    if device is None or device.type is None:
        raise UsageError(f"'{given}' is not a device type, such as 'CPU' or 'GPU'.")
    return device.type
