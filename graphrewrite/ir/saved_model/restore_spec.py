"""The entries of a checkpoint, as restore ops name them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from graphrewrite import ops
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor

VARIABLE_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
"""`tf.saved_model.load` restores a variable only from a key that ends in this."""
TABLE_PARTS = ("-keys", "-values")
"""The endings of the two keys of a mutable table."""


class RestoreSpec(NamedTuple):
    """A tensor of the checkpoint, or a part of one, as a restore op asks for it."""

    key: bytes
    part: bytes  # Empty, or the whole shape and then each axis's extent: b"10 4 5,5:-".
    dtype: DType

    @staticmethod
    def whole(name: str, dtype: DType) -> RestoreSpec:
        return RestoreSpec(name.encode(errors="surrogateescape"), b"", dtype)

    @property
    def name(self) -> str:
        return self.key.decode(errors="surrogateescape")

    def fetch(self, checkpoint: Checkpoint) -> Tensor | None:
        """The value, not yet read. None where restoring it would fail."""
        if self.name not in checkpoint or self.dtype.numpy is None:
            return None
        whole = checkpoint[self.name]
        if whole.dtype is not self.dtype:
            return None
        if not self.part:
            return whole
        if (index := self.index_in(whole)) is None:
            return None
        shape = [axis.stop - axis.start for axis in index]
        if checkpoint.reader is None or self.name in checkpoint.added:
            return Tensor.lazy(self.dtype, shape, lambda: whole.numpy()[index])
        read = functools.partial(checkpoint.reader.read, self.name, index)
        return Tensor.lazy(self.dtype, shape, read)

    def value_id(self, checkpoint: Checkpoint) -> Hashable:
        """Equal for entries that hold the same value. Keras 2 stores some variables twice."""
        if self.name in checkpoint.added:
            return checkpoint.added[self.name], self.part
        reader = None if self.part else checkpoint.reader
        entry = reader.entries.get(self.name) if reader else None
        return entry if entry and entry.checksum is not None else self

    def index_in(self, whole: Tensor) -> tuple[slice, ...] | None:
        """Where the part lies, unless it does not fit."""
        try:
            *sizes, extents = self.part.decode().split()
            index = tuple(map(_slice, extents.split(":"), whole.shape))
            fits = tuple(map(int, sizes)) == whole.shape and extents.count(":") + 1 == len(sizes)
        except ValueError:
            return None
        return index if fits else None


def restore_specs(node: Node) -> dict[Value, RestoreSpec]:
    """What each output is, if `node` is a restore op with constant keys."""
    if node.op not in ops.RESTORES or len(node.inputs) < 2 or node.can_be_fed:
        return {}
    tensors, outputs = [value.constant for value in node.inputs[1:]], node.outputs
    if any(t is None or t.dtype is not DType.STRING or t.size != len(outputs) for t in tensors):
        return {}
    keys, *parts = [tensor.numpy().reshape(-1) for tensor in tensors if tensor]
    return {
        value: RestoreSpec(keys[i], parts[0][i] if parts else b"", value.dtype or DType.VARIANT)
        for i, value in enumerate(outputs)
    }


def add_reader(filename: Value, specs: Sequence[RestoreSpec]) -> tuple[Value, ...]:
    """Adds one op that reads all of `specs`."""
    graph = filename.node.graph
    keys = graph.add_constant([spec.key for spec in specs], name="saver/keys")
    parts = graph.add_constant([spec.part for spec in specs], name="saver/parts")
    inputs = [filename, *keys.outputs, *parts.outputs]
    attrs = {"dtypes": [spec.dtype for spec in specs]}
    return graph.add("RestoreV2", inputs, name="saver/read", attrs=attrs).outputs


def add_restore_steps(filename: Value, state: Mapping[Value, Sequence[RestoreSpec]]) -> list[Node]:
    """Adds the nodes that restore variables from one entry each, and mutable tables from two."""
    values = iter(add_reader(filename, [spec for specs in state.values() for spec in specs]))
    steps = []
    for handle, specs in state.items():
        op = "Assign" if handle.is_ref else "AssignVariableOp"
        op = "LookupTableImportV2" if len(specs) > 1 else op
        inputs = [handle, *(next(values) for _ in specs)]
        steps.append(filename.node.graph.add(op, inputs, name=f"{handle.node.name}/restore"))
    return steps


def _slice(extent: str, size: int) -> slice:
    start, length = (0, size) if extent == "-" else map(int, extent.split(","))
    if not 0 <= start <= start + length <= size:
        raise ValueError(extent)
    return slice(start, start + length)
