"""Finds the values of a loop's body that are one element of a tensor in each step."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from graphrewrite import Builder, Context, Function, Node, Value, ops

# These run once for all steps, if they need no state.
_HOISTED = ops.COMPARISONS | ops.ADDS | {"Sub", "Mul", "Cast", "LogicalNot"}


class Sequences:
    """Adds each such tensor beside the loop, with the steps on axis 0. It may have further ones."""

    def __init__(
        self,
        b: Builder,
        invariants: Mapping[Value, Value],
        counters: Container[Value],
        count: Value,
        ctx: Context,
    ) -> None:
        self._b, self._count, self._ctx = b, count, ctx
        self._invariants, self._counters = invariants, counters
        self._found: dict[Value, Value] = {}

    def of(self, body: Function) -> dict[Value, Value]:
        """From the element in the body to the whole tensor."""
        for node in body.sorted():
            whole = self._hoisted(node) if node.op in _HOISTED else self._read(node)
            if whole:
                self._found[node.outputs[0]] = whole
        return self._found

    def _read(self, node: Node) -> Value | None:
        inputs = [value.source for value in node.inputs]
        tensor = self._invariants.get(inputs[0]) if inputs else None
        if tensor is None:
            return None
        match node.op, inputs[1:]:
            case "TensorListGetItem", [index, _] if index in self._counters:
                maker = tensor.source.node
                is_unstacked = maker.op == "TensorListFromTensor" and not maker.can_be_fed
                return maker.inputs[0] if is_unstacked else None
            case "Gather", [index] if index in self._counters:
                return tensor
            case "GatherV2", [index, axis] if index in self._counters:
                is_plain = isinstance(axis.literal, int) and not node.attrs["batch_dims"]
                return self._steps_first(tensor, axis.literal) if is_plain else None
            case "GatherV2", [index, axis] if last := self.last_index(index):
                is_plain = isinstance(axis.literal, int) and not node.attrs["batch_dims"]
                steps = self._steps_first(tensor, axis.literal) if is_plain else None
                b = self._b
                return steps and b.GatherV2(steps, b.Sub(last, b.Range(0, self._count, 1)), 0)
            case "StridedSlice", [Value(Node("Pack", begin)), _, strides]:
                for at, index in enumerate(begin):
                    if index.source in self._counters and strides.is_filled_with(1):
                        is_plain = _indexes_one_axis(node, at, len(begin))
                        return self._steps_first(tensor, at) if is_plain else None
        return None

    def last_index(self, index: Value) -> Value | None:
        """For an index `last - counter`, which runs backwards: `last`, beside the loop."""
        match index.source.node:
            case Node("Sub", [last, counter]) if counter.source in self._counters:
                if isinstance(last.literal, int):
                    return self._b.constant(last.literal, last.dtype)
                outer = self._invariants.get(last.source)
                return outer if outer and self._ctx.shape(outer).rank == 0 else None
        return None

    def _steps_first(self, tensor: Value, axis: int) -> Value | None:
        rank = self._ctx.shape(tensor).rank or 0
        if not axis or not -rank <= axis < rank:
            return None if axis else tensor
        order = [axis % rank, *(other for other in range(rank) if other != axis % rank)]
        moved: Value = self._b.Transpose(tensor, order)
        return moved

    def _hoisted(self, node: Node) -> Value | None:
        """An op on elements and invariants, such as dropout; or a comparison with the counter."""
        b, inputs = self._b, [value.source for value in node.inputs]
        counters = [x for x in inputs if x in self._counters and node.op in ops.COMPARISONS]
        elements = [x for x in inputs if x in self._found]
        fixed = [x for x in inputs if x in self._invariants or x.constant]
        if not (counters or elements) or len(counters + elements + fixed) != len(inputs):
            return None
        ranks = [(self._ctx.shape(self._found[x]).rank or 0) - 1 for x in elements]
        ranks += [self._rank(self._invariants.get(x, x)) for x in fixed]
        rank = max(ranks, default=-1)
        # Broadcasting to more than a matrix in every step at once could take much memory.
        if not 0 <= min(ranks, default=-1) <= rank <= 2 or set(ranks[: len(elements)]) - {rank}:
            return None

        def whole(x: Value) -> Any:
            if x in counters:
                return b.Reshape(b.Range(0, self._count, 1), [-1, *[1] * rank])
            if x in elements:
                return b.Slice(self._found[x], [0] * (rank + 1), [self._count, *[-1] * rank])
            return self._invariants.get(x) or b.constant(x.constant)

        result: Value = getattr(b, node.op)(*map(whole, inputs), **node.attrs)
        return result

    def _rank(self, value: Value) -> int:
        rank = self._ctx.shape(value).rank
        return -1 if rank is None else rank


def _indexes_one_axis(node: Node, axis: int, count: int) -> bool:
    """Whether a StridedSlice with `count` entries is `x[:, :, i, :]`, with the index at `axis`."""
    attrs, others = node.attrs, (1 << count) - 1 - (1 << axis)
    is_whole = attrs["begin_mask"] & attrs["end_mask"] & others == others
    is_plain = not (attrs["ellipsis_mask"] or attrs["new_axis_mask"])
    return bool(is_whole and is_plain and attrs["shrink_axis_mask"] == 1 << axis)
