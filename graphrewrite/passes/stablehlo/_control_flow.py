"""Calls, branches, loops and assertions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphrewrite import Declined, DType, Node, Value
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator
from graphrewrite.passes.stablehlo._views import View
from graphrewrite.runtime.stablehlo.program import Operation, Region


def call(t: Translator, op: Operation, *operands: View) -> list[View]:
    if (function := t.module.program.functions.get(op.attrs["callee"])) is None:
        raise Declined("its function has no body")
    outer, t.module.scope = t.module.scope, t.prefix
    results = t.run(function, operands)
    t.module.scope = outer
    return results


def composite(t: Translator, op: Operation, *operands: View) -> View | Sequence[View]:
    """A known op with its definition, such as `chlo.erf`; any other is a call."""
    if op.attrs["name"].startswith("chlo.") and op.attrs["name"] in t.module.translations:
        return t.module.translations[op.attrs["name"]](t, op, *operands)
    return call(t, replace(op, attrs={"callee": op.attrs["decomposition"]}), *operands)


def map_scalars(t: Translator, op: Operation, *operands: View) -> list[View]:
    return t.apply(op.regions[0], *operands)


def if_else(t: Translator, op: Operation, condition: View) -> Sequence[View]:
    then, otherwise = op.regions
    return t.branch(condition, lambda t: t.run(then, []), lambda t: t.run(otherwise, []))


def case(t: Translator, op: Operation, index: View) -> Sequence[View]:
    """As nested Ifs, which converters take. An index that is out of range takes the last branch."""
    last = len(op.regions) - 1

    def among(t: Translator, low: int, high: int) -> Sequence[View]:
        if low == high:
            return t.run(op.regions[low], [])
        middle = (low + high) // 2
        is_low = t.map("Equal" if low == middle else "LessEqual", index, middle)
        if low < middle and high == last:
            is_low = t.map("LogicalAnd", is_low, t.map("GreaterEqual", index, 0))
        return t.branch(
            is_low, lambda t: among(t, low, middle), lambda t: among(t, middle + 1, high)
        )

    return among(t, 0, last)


def while_loop(t: Translator, op: Operation, *initial: View) -> list[View]:
    """What the body only passes on is no variable. A counter is known to stay below its limit."""
    condition, body = op.regions
    pairs = enumerate(zip(body.arguments, body.results, strict=True))
    changing = [slot for slot, (argument, result) in pairs if argument != result]
    limits: dict[int, Size] = {}

    def complete(variables: Sequence[View]) -> list[View]:
        new = dict(zip(changing, variables, strict=True))
        return [new.get(slot, x) for slot, x in enumerate(initial)]

    def test(t: Translator, variables: list[View]) -> View:
        (result,) = t.run(condition, complete(variables))
        limits.update(_limit(t, condition, changing))
        return result

    def step(t: Translator, variables: list[View]) -> list[View]:
        arguments = complete(variables)
        for slot, limit in limits.items():
            start, counter = initial[slot].scalar, arguments[slot].stored
            if start is not None and isinstance(counter, Value) and _counts_up(t, body, slot):
                bounded = sizes.element(counter, None, lows=(start,), highs=(limit - 1,))
                if sizes.fits(start, initial[slot].dtype) and sizes.fits(
                    limit, initial[slot].dtype
                ):
                    arguments[slot] = View.of_array(bounded, initial[slot].dtype)
        results = t.run(body, arguments)
        return [results[slot] for slot in changing]

    return complete(t.loop(test, step, [initial[slot] for slot in changing]))


def _limit(t: Translator, condition: Region, changing: Sequence[int]) -> dict[int, Size]:
    """The variable and the fixed limit of a condition `variable < limit`."""
    match condition.producer(condition.results[0]):
        case Operation("compare", [x, y], attrs={"comparison_direction": "LT"}):
            limit = t.module.views[y]
            slots = [slot for slot in changing if condition.arguments[slot] == x]
            if slots and limit.dtype in sizes.DTYPES:
                (size,) = t.elements(limit)
                is_fixed = all(v.node.graph is not t.b.graph for v in sizes.values_in(size))
                return {slots[0]: size} if is_fixed else {}
    return {}


def _counts_up(t: Translator, body: Region, slot: int) -> bool:
    match body.producer(body.results[slot]):
        case Operation("add", [x, y]) if x == body.arguments[slot] and y not in body.arguments:
            if step := body.producer(y):
                return step.name == "constant" and bool(step.attrs["value"] == 1)
            return bool(t.module.views[y].scalar == 1)
    return False


def shape_assertion(t: Translator, op: Operation, condition: View, *details: View) -> list[View]:
    """JAX checks what it assumed of the free dimensions. The rest may assume it too."""
    if not t.module.checks_shapes or condition.scalar:
        return []
    is_routine = t.is_outermost and _learn(t, op)
    if not is_routine:
        message = op.attrs.get("error_message", "").partition(" Please see")[0]
        data = [t.b.constant(message, DType.STRING), *map(t.value, details)]
        assertion: Node = t.b.Assert(t.value(condition), data, name=t.prefix + "Assert")
        t.module.assertions += [assertion] if t.is_outermost else []
    return []


def _learn(t: Translator, op: Operation) -> bool:
    """Notes a bound on a size, or that two are equal. Says whether that only rules out 0."""
    main = t.module.program.functions["main"]
    match main.producer(op.operands[0]):
        case Operation("compare", [x, y], attrs={"comparison_direction": direction}):
            size, other = (t.module.views[value].scalar for value in (x, y))
        case _:
            return False
    symbol = sizes.as_symbol(size) if isinstance(size, sizes.Polynomial) else None
    if not symbol or symbol.op != "Shape" or other is None:
        return False
    if direction == "GE" and isinstance(other, int):
        t.assume(symbol, sizes.of_symbol(replace(symbol, lows=(*symbol.lows, other))))
    elif direction == "EQ" and isinstance(other, sizes.Polynomial):
        t.assume(symbol, other)
    return direction == "GE" and other == 1
