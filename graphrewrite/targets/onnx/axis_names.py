"""Names the free axes of inputs and outputs.

ONNX Runtime plans its memory by these names, so two axes share one only if they must be equal.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphrewrite import Context, Dim, Node
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoint_io import parameter_name
from graphrewrite.runtime.worker.onnx_files import NamedDims
from graphrewrite.runtime.worker.onnx_markers import MARKER_OP


def named_shapes(model: Model, entry: Entry) -> Mapping[str, NamedDims]:
    """The shape of each input and output whose rank is known, by its key."""
    ctx = Context(model)
    sizes = _EqualSizes(model, ctx)
    names: dict[int | Dim, str] = {}
    shapes: dict[str, NamedDims] = {}
    for key, port in (*entry.inputs.items(), *entry.outputs.items()):
        value, stem = model.graph.value(port.address.tensor), parameter_name(key.split(":")[0])
        if (dims := ctx.dims(value)) is None:
            continue
        known = ctx.shape(value, trust_batch_size=True).dims or ()
        named: list[int | str] = []
        for axis, (fixed, size) in enumerate(zip(known, dims, strict=True)):
            if fixed is not None:
                named.append(fixed)
                continue
            name = f"{stem}_axis{axis}"
            if key in entry.inputs and not axis:
                name = f"{stem}_batch" if "batch" in names.values() else "batch"
            while name in names.values():
                name += "_"
            named.append(names.setdefault(sizes.representative(size), name))
        shapes.setdefault(key, named)
    return shapes


class _EqualSizes:
    """The sizes that are equal in every run which succeeds, such as the rows of a concatenation."""

    def __init__(self, model: Model, ctx: Context) -> None:
        self._ctx = ctx
        self._parents: dict[int | Dim, int | Dim] = {}
        # A node in a TF1 branch may not run, and then demands nothing.
        nodes = [] if model.graph.has_v1_control_flow else model.graph.sorted()
        joins = [node for node in nodes if len(node.inputs) > 1]
        for node in joins * 2:  # A later node may show that an earlier one does not broadcast.
            self._join(node)

    def representative(self, size: int | Dim) -> int | Dim:
        while size in self._parents:
            size = self._parents[size]
        return size

    def _join(self, node: Node) -> None:
        if node.op == MARKER_OP:
            self._join_rnn(node)
        axes = self._ctx.axes(node)
        if axes is None or not axes.outputs:
            return
        for axis, result in enumerate(self._ctx.dims(node.outputs[0]) or ()):
            if isinstance(result, int) or axis >= len(axes.outputs[0]):
                continue
            operands = [
                self.representative(dims[own])
                for slot, own in axes.backward(axis).items()
                if (dims := self._ctx.dims(node.inputs[slot]))
            ]
            if operands and not (axes.broadcasts and len(set(operands)) > 1):
                self._unite(*operands, result)

    def _join_rnn(self, marker: Node) -> None:
        """Its results are [steps, 1, batch, units] and [1, batch, units]."""
        steps, batch, _ = self._ctx.dims(marker.inputs[0]) or (0, 0, 0)
        for stated in marker.consumers:
            if batch and stated.op == "EnsureShape" and (dims := self._ctx.dims(stated.outputs[0])):
                self._unite(batch, dims[-2])
                self._unite(steps, *dims[:-3])

    def _unite(self, *sizes: int | Dim) -> None:
        first, *others = dict.fromkeys(map(self.representative, sizes))
        self._parents.update(dict.fromkeys(others, first))
