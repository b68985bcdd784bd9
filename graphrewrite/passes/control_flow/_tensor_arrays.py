"""Writes the TensorArrays of a TF1 loop as TensorLists.

An array is a resource, and a float, its flow, orders the ops on it. A list is a value. So the list
takes the place of the flow, and the handle is no longer needed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from graphrewrite import Builder, Context, Dim, DType, Node, Shape, Value, ancestors, ops

_WRITES = ("TensorArrayWriteV3", "TensorArrayScatterV3")
_READS = ("TensorArrayReadV3", "TensorArrayGatherV3", "TensorArraySizeV3")


class TensorArrays:
    """The arrays that a loop touches. Declines any that a list cannot stand for."""

    def __init__(self, loop: Collection[Node], ctx: Context) -> None:
        self._ctx, self._loop = ctx, loop
        self.nodes: dict[Node, None] = {}
        """The ops on the arrays, and those that hand on their flows."""
        self.tokens: dict[Value, Node] = {}
        """The TensorArrayV3 of each handle and flow."""
        used = [node for node in loop if node.op.startswith("TensorArray")]
        for node in used:
            is_known = node.op in ("TensorArrayV3", *_WRITES, *_READS)
            ctx.require(is_known, f"a list has nothing for its {node.op}")
        for node in ancestors(used, _handle_producers):
            if node.op == "TensorArrayV3":
                self._follow(node)
        for node in (*used, *self.nodes):
            self._check(node)
        self._is_whole = {node: self._covers_array(node) for node in self.nodes}

    def translate(self, b: Builder, node: Node, inputs: Sequence[Value]) -> Value:
        """The result of one of `nodes`, or the list if it gives a flow."""
        if node.op == "Identity":
            return inputs[0]
        array = self.tokens[node.inputs[0]] if node.op != "TensorArrayV3" else node
        dtype, shape = array.attrs["dtype"], _literal(array.attrs["element_shape"])
        is_dynamic, gathered = array.attrs["dynamic_size"], node.attrs.get("element_shape", Shape())
        result: Value
        match node.op, inputs:
            case "TensorArrayV3", [size]:
                result = b.TensorListReserve(shape, size, element_dtype=dtype)
            case "TensorArrayWriteV3", [_, index, item, items]:
                grows = {"resize_if_index_out_of_bounds": True} if is_dynamic else {}
                result = b.TensorListSetItem(items, index, item, **grows)
            case "TensorArrayScatterV3", [_, _, rows, _] if self._is_whole[node]:
                result = b.TensorListFromTensor(rows, shape)
            case "TensorArrayScatterV3", [_, indices, rows, items]:
                result = b.TensorListScatterIntoExistingList(items, rows, indices)
            case "TensorArrayReadV3", [_, index, items]:
                result = b.TensorListGetItem(items, index, shape, element_dtype=dtype)
            case "TensorArrayGatherV3", [_, _, items] if self._is_whole[node]:
                count = (not is_dynamic and array.inputs[0].literal) or -1
                attrs = {"element_dtype": dtype, "num_elements": count}
                result = b.TensorListStack(items, _literal(gathered), **attrs)
            case "TensorArrayGatherV3", [_, indices, items]:
                result = b.TensorListGather(items, indices, _literal(gathered), element_dtype=dtype)
            case _:
                result = b.TensorListLength(inputs[-1])
        return result

    def _follow(self, array: Node) -> None:
        self.nodes[array] = None
        pending = list(array.outputs)
        while pending:
            if (value := pending.pop()) in self.tokens:
                continue
            self.tokens[value] = array
            for node in value.consumers:
                self.nodes[node] = None
                if node.op in (*_WRITES, "Identity") or node.op in ops.V1_CONTROL_FLOW:
                    pending += node.outputs[:1] if node.op in ops.MERGES else node.outputs

    def _check(self, node: Node) -> None:
        require, is_inside = self._ctx.require, node in self._loop
        arrays = [self.tokens.get(value) for value in node.inputs]
        if node.op in (*_WRITES, *_READS) and node.is_well_formed:
            handle, *data, flow = arrays
            is_plain = handle is not None and handle is flow and not any(data)
        elif node.op == "TensorArrayV3":
            is_plain = node.is_well_formed and node.attrs["dtype"] is not DType.RESOURCE
        else:
            is_routing = node.op == "Identity" or (is_inside and node.op in ops.V1_CONTROL_FLOW)
            is_plain = is_routing and (node.op not in ops.MERGES or len(set(arrays)) == 1)
        require(is_plain, f"a list cannot stand for the TensorArray at '{node.name}'")
        # A list is written only for those who read the result of the write.
        is_awaited = node.control_consumers and (node.op in (*_WRITES, "Exit") or not is_inside)
        is_ordered = not is_awaited or node.op in _READS
        if node.op in _WRITES:
            is_ordered &= not any(map(_is_invariant, ancestors([node], self._flow_producers)))
        require(is_ordered, f"more than its flow orders the TensorArray at '{node.name}'")

    def _flow_producers(self, node: Node) -> list[Node]:
        flows = (v for v in node.inputs if v in self.tokens and v.dtype is not DType.RESOURCE)
        return [value.node for value in flows]

    def _covers_array(self, node: Node) -> bool:
        """Whether a scatter or a gather takes all the elements, in order."""
        if node.op not in ("TensorArrayScatterV3", "TensorArrayGatherV3"):
            return False
        array, indices = self.tokens[node.inputs[0]], node.inputs[1].source
        count: tuple[int | Dim, ...] | None = None
        match indices.node:
            case Node("Range", [start, limit, step], can_be_fed=False):
                size = limit.source.node
                if (start.literal, step.literal) != (0, 1):
                    return False
                if node.op in _READS and size.op == "TensorArraySizeV3" and not size.can_be_fed:
                    return size.inputs[1].source is node.inputs[-1].source
                count = self._ctx.sizes(limit)
            case _ if (tensor := indices.constant) and tensor.size:
                is_range = np.array_equal(tensor.numpy(), np.arange(tensor.size))
                count = (tensor.size,) if is_range else None
        is_fixed = not array.attrs["dynamic_size"]
        return is_fixed and count is not None and count == self._ctx.sizes(array.inputs[0])


def _handle_producers(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if value.dtype is DType.RESOURCE]


def _is_invariant(node: Node) -> bool:
    return node.op == "Enter" and bool(node.attrs["is_constant"])


def _literal(shape: Shape) -> np.ndarray[tuple[int, ...], np.dtype[np.int32]]:
    sizes = -1 if shape.dims is None else [-1 if size is None else size for size in shape.dims]
    return np.array(sizes, np.int32)
