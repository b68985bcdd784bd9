"""Whether a type of device can run a node without XLA."""

from __future__ import annotations

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime import kernels


def missing_kernel(node: Node, device_type: str) -> str | None:
    """What the kernel registry lacks for `node`, in words. A call by op name needs no kernel."""
    if node.op in node.graph.model.functions:
        return None
    if not is_registered(node):
        return f"{node.op} is not an op of the installed TensorFlow"
    label = node.attrs.get("_kernel", "")
    found = [k for k in kernels.kernels_for(node.op, device_type) if k.label == label]
    if not found:
        return f"{node.op} has no {device_type} kernel"
    constrained = sorted({name for kernel in found for name in kernel.dtypes})
    dtypes = {name: _dtypes(node.attrs.get(name)) for name in constrained}
    if any(kernel.accepts(dtypes) for kernel in found):
        return None
    listed = ", ".join(f"{name}={'+'.join(map(str, given))}" for name, given in dtypes.items())
    return f"{node.op} has no {device_type} kernel for {listed}"


def _dtypes(attr: object) -> list[DType]:
    return [
        item for item in (attr if isinstance(attr, list) else [attr]) if isinstance(item, DType)
    ]
