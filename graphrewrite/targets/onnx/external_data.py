"""Keeps large weights out of the protobufs, none of which can pass 2 GiB.

tf2onnx sees each such weight as an input, which then becomes an initializer with external data.
"""

from __future__ import annotations

from pathlib import Path

from graphrewrite import Builder, Node, Value, ancestors
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime.schema import MAX_MESSAGE_BYTES
from graphrewrite.runtime.worker.onnx_files import ExternalTensor

MAX_INLINE_BYTES = MAX_MESSAGE_BYTES - 2**26  # The rest is for the nodes.
_MIN_BYTES = 512  # A smaller one may be a shape, which tf2onnx has to read.
_ALIGNMENT = 2**16  # So that a runtime can map each weight into memory, on any system.


def detach_weights(model: Model, file: Path) -> dict[Value, ExternalTensor]:
    """If the weights are too large, moves the largest into `file`, and placeholders stand in."""
    total = sum(_size(node) for graph in model.graphs for node in graph.find("Const"))
    if total <= MAX_INLINE_BYTES:
        return {}
    detached: dict[Value, ExternalTensor] = {}
    setup = ancestors(model.initializers)  # Nothing is fed to it.
    candidates = [n for n in model.graph.find("Const") if n not in setup and _size(n) >= _MIN_BYTES]
    with file.open("wb") as stream:
        for node in sorted(candidates, key=_size, reverse=True):
            # tf2onnx holds several copies of what stays, and Grappler may fold it into more.
            if total <= MAX_INLINE_BYTES // 4:
                break
            tensor = node.attrs["value"]
            if tensor.dtype.numpy is None or tensor.dtype.numpy.kind not in "fiu":
                continue
            offset = stream.seek(-stream.tell() % _ALIGNMENT, 1)
            tensor.numpy().tofile(stream)
            total -= _size(node)
            name = f"graphrewrite_weight_{len(detached)}"
            stand_in = Builder(model.graph).Placeholder(
                dtype=tensor.dtype, shape=Shape(tensor.shape), name=name
            )
            node.become("Identity", [stand_in])
            detached[stand_in] = ExternalTensor(name, file.name, offset, stream.tell() - offset)
    return detached


def _size(const: Node) -> int:
    return int(const.attrs["value"].nbytes)
