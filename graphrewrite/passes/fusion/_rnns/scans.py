"""Reads a While as a scan: a counted loop that takes one element of each sequence in each step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphrewrite import (
    Builder,
    Call,
    CallKind,
    Context,
    Declined,
    Dim,
    DType,
    Linear,
    Node,
    Value,
    ancestors,
    ops,
)
from graphrewrite.passes.fusion._rnns.sequences import Sequences


@dataclass(frozen=True)
class State:
    """A loop variable that each step replaces."""

    initial: Value
    argument: Value
    result: Value


@dataclass(frozen=True)
class Write:
    """A TensorList into which each step puts an item, and which no step reads.

    A tensor in which each step overwrites one row is read as a new list.
    """

    initial: Value
    argument: Value
    item: Value
    keeps_all: bool  # Otherwise each step overwrites element 0.


class Scan:
    """The role of each variable of a loop. Declines a loop that is no scan.

    It adds the number of steps and the sequences beside the loop.
    """

    def __init__(self, loop: Node, ctx: Context) -> None:
        condition, body = Call(loop, CallKind.WHILE).functions
        ctx.require(
            not ctx.has_effects(loop),
            "it reads variables or has other effects; freeze the variables first",
        )
        self.loop, self.condition, self.body, self._ctx = loop, condition, body, ctx
        self.counters: dict[Value, None] = {}
        self.invariants: dict[Value, Value] = {}  # From the body's argument to the loop's operand.
        self.states: list[State] = []
        self.writes: list[Write] = []
        self.linear = functools.cache(self._linear)

        results = [result.source for result in body.results]
        variables = list(zip(loop.inputs, body.arguments, results, strict=True))
        for initial, argument, result in variables:
            if result is argument:
                self.invariants[argument] = initial
            elif _is_zero(initial) and _adds_one(result, argument):
                self.counters[argument] = None
        b = Builder(loop)
        self._bounds = self._limits(b)
        known = [limit.literal for limit in self._bounds]
        self.length = None if None in known else max(min(known), 0)
        self.count: Value = (
            b.Maximum(functools.reduce(b.Minimum, self._bounds), 0)
            if self.length is None
            else b.constant(self.length, DType.INT32)
        )
        self._reader = Sequences(b, self.invariants, self.counters, self.count, ctx)
        # For each tensor that is written: its initial value, and whether its last row comes first.
        self._stacked: dict[Value, tuple[Value, bool]] = {}
        for variable in variables:
            initial, argument, result = variable
            if argument in self.invariants or argument in self.counters:
                continue
            if write := self._write(*variable) or self._row_write(*variable):
                self.writes.append(write)
            else:
                self.states.append(State(initial, argument, self.origin(result)))
        self.sequences = self._reader.of(body)

    def outputs(self, finals: Sequence[Value]) -> list[Value]:
        """What stands for each output of the loop, given the final states and lists."""
        carried = [state.argument for state in self.states] + [w.argument for w in self.writes]
        new = self.invariants | dict(zip(carried, finals, strict=True))
        for argument, (tensor, is_reversed) in self._stacked.items():
            b, dims = Builder(self.loop), self._ctx.dims(tensor) or ()
            attrs = {"element_dtype": tensor.dtype, "num_elements": self.length or -1}
            stacked = b.TensorListStack(new[argument], b.shape(dims[1:]), **attrs)
            stacked = b.ReverseV2(stacked, [0]) if is_reversed else stacked
            new[argument] = b.Reshape(stacked, b.shape(dims))  # The next layer needs its sizes.
        return [new.get(x, self.count) for x in self.body.arguments]

    def dims(self, value: Value) -> tuple[int | None, ...] | None:
        """The dimensions of a value of the body."""
        if value in self.sequences:
            dims = self._ctx.shape(self.sequences[value]).dims
            return dims and dims[1:]
        return self._ctx.shape(value).dims

    def origin(self, value: Value) -> Value:
        """The value of the body that this one merely repeats, or else itself.

        Keras tiles a mask by one, and at inference its dropout is a product with ones.
        """
        while True:
            match (value := value.source).node:
                case Node("Tile", [x, times]) if times.is_filled_with(1):
                    value = x
                case Node("Mul", [x, y]) if self._is_ones_like(y.source, x.source):
                    value = x
                case _:
                    return value

    def _is_ones_like(self, ones: Value, x: Value) -> bool:
        if not ones.is_filled_with(1):
            return False
        match ones.node:
            case Node("OnesLike", [like]) | Node("Fill", [Value(Node("Shape", [like])), _]):
                return like.source is x
        return ones.constant is not None and ones.shape.dims == self.dims(x)

    def _linear(self, value: Value) -> Linear | None:
        """A matrix of the body as a form whose operands are matrices, and not concatenations."""
        form = self._ctx.linear(value) if self._ctx.shape(value).rank == 2 else None
        if form is None:
            return None
        multiplied = {node.inputs[0].source for node in form.nodes if node.op == "MatMul"}
        total = Linear({}, form.bias, form.nodes)
        for x, matrix in form.terms.items():
            if x.source not in multiplied and (self.dims(x) or ())[1:] != (len(matrix),):
                return None
            start = 0
            for part, width in self._concatenated(self.origin(x), len(matrix)):
                total += Linear({part: matrix[start : start + width]}, np.zeros_like(form.bias))
                start += width
        return total

    def _concatenated(self, x: Value, width: int) -> list[tuple[Value, int]]:
        """The parts that stand side by side in `x`, with their widths."""
        match x.node:
            case Node("ConcatV2", [*inputs, axis]) if axis.literal in (1, -1):
                parts = [self.origin(value) for value in inputs]
                widths = [(self.dims(part) or [0])[-1] or 0 for part in parts]
                if widths.count(0) == 1:
                    widths[widths.index(0)] = max(width - sum(widths), 0)
                if all(widths) and sum(widths) == width:
                    return list(zip(parts, widths, strict=True))
        return [(x, width)]

    def _write(self, initial: Value, argument: Value, result: Value) -> Write | None:
        match result.node:
            case Node("TensorListSetItem", [target, index, item], attrs=attrs):
                is_private = target is argument and argument.use_count == result.use_count == 1
                keeps_all = index.source in self.counters
                may_grow = attrs.get("resize_if_index_out_of_bounds")
                if is_private and not may_grow and (keeps_all or _is_zero(index)):
                    return Write(initial, argument, self.origin(item), keeps_all)
        return None

    def _row_write(self, initial: Value, argument: Value, result: Value) -> Write | None:
        """Each step overwrites the next row, from either end, and there is a step for each row."""
        match result.node:
            case Node(
                "TensorScatterUpdate",
                [
                    target,
                    Value(Node("Reshape", [i, shape])),
                    Value(Node("ExpandDims", [item, axis])),
                ],
            ) if target is argument and argument.use_count == result.use_count == 1:
                rows, *dims = self._ctx.dims(initial) or (0,)
            case _:
                return None
        if not rows or shape.literal != (1, 1) or axis.literal != 0:
            return None
        if {self._ctx.sizes(bound) for bound in self._bounds} != {(rows,)}:
            return None
        is_reversed = i.source not in self.counters
        if is_reversed and not self._is_last(self._reader.last_index(i), rows):
            return None
        b, self._stacked[argument] = Builder(self.loop), (initial, is_reversed)
        items = b.TensorListReserve(b.shape(dims), b.size(rows), element_dtype=item.dtype)
        return Write(items, argument, self.origin(item), keeps_all=True)

    def _is_last(self, index: Value | None, rows: int | Dim) -> bool:
        match index and index.source.node:
            case Node("AddV2", [size, addend]) if addend.literal == -1:
                return self._ctx.sizes(size) == (rows,)
        return index is not None and isinstance(rows, int) and index.literal == rows - 1

    def _limits(self, b: Builder) -> list[Value]:
        """The bounds in a condition of the form `counter < bound and ...`, beside the loop."""
        in_body = dict(zip(self.condition.arguments, self.body.arguments, strict=True))
        fixed = {x: self.invariants[y] for x, y in in_body.items() if y in self.invariants}
        limits: dict[Value, None] = {}
        pending = [self.condition.results[0]]
        while pending:
            match pending.pop().source.node:
                case Node("LogicalAnd", terms):
                    pending += terms
                case Node("Less", [i, bound]) if in_body.get(i.source) in self.counters:
                    above = ancestors([bound.node])
                    is_fixed = all(x in fixed or x.node not in above for x in in_body)
                    is_scalar = is_fixed and self._ctx.shape(bound).rank == 0
                    self._ctx.require(is_scalar, "the bound on its counter is not a fixed scalar")
                    inputs = {x: y for x, y in fixed.items() if x.node in above}
                    limits.update(dict.fromkeys(b.copy([bound], inputs=inputs)))
                case _:
                    raise Declined("its condition tests more than a counter that starts at 0")
        return list(limits)


def _is_zero(value: Value) -> bool:
    return value.dtype is DType.INT32 and value.literal == 0


def _adds_one(result: Value, argument: Value) -> bool:
    orders = itertools.permutations(result.node.inputs) if result.node.op in ops.ADDS else ()
    return any(x.source is argument and y.literal == 1 for x, y in orders)
