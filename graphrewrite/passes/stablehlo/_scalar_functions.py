"""Recognizes the functions of scalars that reductions, scatters and sorts take."""

from __future__ import annotations

from typing import Any, TypeAlias

from graphrewrite.runtime.stablehlo.program import Region

Expression: TypeAlias = Any
"""The position of an argument, or a tuple of an op's name and its operands."""

_MAX_OPERATIONS = 200
_FOR_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def expression(region: Region, value: int) -> Expression:
    """A comparison is named by its direction. Constants differ by their identity alone."""
    if value in region.arguments:
        return region.arguments.index(value)
    op = region.producer(value)
    if op is None or op.regions or len(region.operations) > _MAX_OPERATIONS:
        return (f"%{value}",)
    if op.name == "compare":
        name = op.attrs["comparison_direction"] + "!" * (
            op.attrs.get("compare_type") == "TOTALORDER"
        )
    else:
        name = f"{op.name}{op.attrs or ''}" + f"#{op.results.index(value)}" * (len(op.results) > 1)
        name += f" to {op.types[0].element}" * op.name.endswith("convert")
    return (name, *(expression(region, operand) for operand in op.operands))


def combiner(region: Region) -> str | None:
    """The op that a function of two scalars is, or `second` if it returns that."""
    match [expression(region, value) for value in region.results]:
        case [1]:
            return "second"
        case [(name, 0, 1)] | [(name, 1, 0)]:
            return _FOR_BOOLS.get(name, name) if region.types[0].element == "bool" else name
    return None


def arg_extremum(region: Region) -> str | None:
    """`Max` or `Min`, if it keeps that value with its first index, and prefers NaN, as JAX does."""
    results = [expression(region, value) for value in region.results]
    for name, direction in (("Max", "GT"), ("Min", "LT")):
        takes_value = ("or", (direction, 0, 2), ("NE", 0, 0))
        takes_index = ("or", takes_value, ("and", ("EQ", 0, 2), ("LT", 1, 3)))
        if results == [("select", takes_value, 0, 2), ("select", takes_index, 1, 3)]:
            return name
    return None


def arguments_of(tree: Expression) -> set[int]:
    return {tree} if isinstance(tree, int) else set().union(*map(arguments_of, tree[1:]))


def shifted(tree: Expression, offset: int) -> Expression:
    """The same function of later arguments."""
    if isinstance(tree, int):
        return tree + offset
    return (tree[0], *(shifted(operand, offset) for operand in tree[1:]))
