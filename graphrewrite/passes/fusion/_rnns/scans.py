"""Reads a While as a scan: a counted loop that takes one element of each sequence in each step."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from graphrewrite import Builder, Context, DType, EditError, Function, Node, Value, ops


@dataclass(frozen=True)
class State:
    """A loop variable that each step replaces."""

    initial: Value
    argument: Value
    result: Value
    final: Value


@dataclass(frozen=True)
class Write:
    """A TensorList into which each step puts an item, and which no step reads."""

    initial: Value
    item: Value
    keeps_all: bool  # Otherwise each step overwrites element 0.
    final: Value


class Scan:
    """The role of each variable of a loop. Raises EditError, with the reason, for another loop."""

    def __init__(self, loop: Node, condition: Function, body: Function, ctx: Context) -> None:
        if ctx.has_effects(loop):
            raise EditError("it reads variables or has other effects; freeze the variables first")
        self.loop, self.condition, self.body, self._ctx = loop, condition, body, ctx
        self.counters: dict[Value, None] = {}
        self.invariants: dict[Value, Value] = {}  # From the body's argument to the loop's operand.
        self.states: list[State] = []
        self.writes: list[Write] = []

        results = [result.source for result in body.results]
        variables = list(zip(loop.inputs, body.arguments, results, loop.outputs, strict=True))
        for initial, argument, result, _ in variables:
            if result is argument:
                self.invariants[argument] = initial
            elif _is_int(initial, 0) and _adds_one(result, argument):
                self.counters[argument] = None
        for initial, argument, result, final in variables:
            if argument in self.invariants or argument in self.counters:
                continue
            if write := self._write(initial, argument, result, final):
                self.writes.append(write)
            else:
                self.states.append(State(initial, argument, self.origin(result), final))

        self.sequences = dict(self._reads())  # From the element in the body to the whole tensor.
        self._limits = self._read_limits()
        known = [int(limit.constant.numpy()) for limit in self._limits if limit.constant]
        self.length = max(min(known), 0) if len(known) == len(self._limits) else None

    def step_count(self, b: Builder) -> Value:
        """The number of steps, as a value beside the loop."""
        if self.length is not None:
            return b.constant(self.length, DType.INT32)
        limits = [b.constant(v.constant) if v.constant else v for v in self._limits]
        count: Value = b.Maximum(functools.reduce(b.Minimum, limits), 0)
        return count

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
                case Node("Tile", [x, times]) if _is_all_ones(times):
                    value = x
                case Node("Mul", [x, y]) if self._is_ones_like(y.source, x.source):
                    value = x
                case _:
                    return value

    def _is_ones_like(self, ones: Value, x: Value) -> bool:
        match ones.node:
            case Node("OnesLike", [like]):
                return like.source is x
            case Node("Fill", [Value(Node("Shape", [like])), element]):
                return like.source is x and _is_all_ones(element)
        return _is_all_ones(ones) and ones.shape.dims == self._ctx.shape(x).dims

    def _write(self, initial: Value, argument: Value, result: Value, final: Value) -> Write | None:
        match result.node:
            case Node("TensorListSetItem", [target, index, item], attrs=attrs):
                is_private = target is argument and argument.use_count == result.use_count == 1
                keeps_all = index.source in self.counters
                may_grow = attrs.get("resize_if_index_out_of_bounds")
                if is_private and not may_grow and (keeps_all or _is_int(index, 0)):
                    return Write(initial, self.origin(item), keeps_all, final)
        return None

    def _reads(self) -> Iterator[tuple[Value, Value]]:
        for read in self.body.find("TensorListGetItem"):
            elements, index, _ = (value.source for value in read.inputs)
            if elements in self.invariants and index in self.counters:
                match self.invariants[elements].source.node:
                    case Node("TensorListFromTensor", [tensor, _], can_be_fed=False):
                        yield read.outputs[0], tensor

    def _read_limits(self) -> list[Value]:
        """The bounds in a condition of the form `counter < bound and ...`."""
        in_body = dict(zip(self.condition.arguments, self.body.arguments, strict=True))
        limits: dict[Value, None] = {}
        pending = [self.condition.results[0]]
        while pending:
            match pending.pop().source.node:
                case Node("LogicalAnd", terms):
                    pending += terms
                case Node("Less", [i, bound]) if in_body.get(i.source) in self.counters:
                    limit = self.invariants.get(in_body.get(bound.source, bound), bound)
                    is_outside = limit.constant or limit.node.graph is self.loop.graph
                    if not is_outside or self._ctx.shape(limit).rank != 0:
                        raise EditError("the bound on its counter is not a fixed scalar")
                    limits[limit] = None
                case _:
                    raise EditError("its condition tests more than a counter that starts at 0")
        return list(limits)


def _is_int(value: Value, number: int) -> bool:
    tensor = value.constant
    is_scalar = tensor is not None and tensor.dtype is DType.INT32 and not tensor.shape
    return is_scalar and tensor is not None and int(tensor.numpy()) == number


def _is_all_ones(value: Value) -> bool:
    return value.constant is not None and bool((value.constant.numpy() == 1).all())


def _adds_one(result: Value, argument: Value) -> bool:
    if result.node.op not in ops.ADDS:
        return False
    x, y = result.node.inputs
    return (x.source is argument and _is_int(y, 1)) or (y.source is argument and _is_int(x, 1))
