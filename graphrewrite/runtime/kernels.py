"""The kernels that the installed TensorFlow registers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphrewrite.runtime import tf_import


@dataclass(frozen=True)
class Kernel:
    """One registration of an op for a type of device."""

    label: str
    dtypes: Mapping[str, frozenset[int]]  # What each constrained attribute may be.

    def accepts(self, dtypes: Mapping[str, Iterable[int]]) -> bool:
        """Whether it runs a node whose type attributes are `dtypes`."""
        return all(allowed.issuperset(dtypes[name]) for name, allowed in self.dtypes.items())


def kernels_for(op: str, device_type: str) -> list[Kernel]:
    """The kernels of an op for a type of device, with those that serve any device."""
    registry = _registry()
    return [*registry.get(device_type, {}).get(op, ()), *registry.get("DEFAULT", {}).get(op, ())]


def has_kernels_for(device_type: str) -> bool:
    """Whether TensorFlow was built for a type of device."""
    return "MatMul" in _registry().get(device_type, {})


def _registry() -> dict[str, dict[str, list[Kernel]]]:
    tf_import.tensorflow()  # Outside the cache, so that withholding it always has its effect.
    return _read_registry()


@functools.cache
def _read_registry() -> dict[str, dict[str, list[Kernel]]]:
    from tensorflow.python.framework import kernels

    found: dict[str, dict[str, list[Kernel]]] = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        dtypes = {c.name: frozenset(c.allowed_values.list.type) for c in kernel.constraint}
        by_op = found.setdefault(kernel.device_type, {})
        by_op.setdefault(kernel.op, []).append(Kernel(kernel.label, dtypes))
    return found
