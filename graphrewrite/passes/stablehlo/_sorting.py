"""Sorts and top-k, as TopKV2 on integer keys: that op is stable, and undefined on NaN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphrewrite import Declined, DType
from graphrewrite.passes.stablehlo._elementwise import total_order
from graphrewrite.passes.stablehlo._layout import positions
from graphrewrite.passes.stablehlo._scalar_functions import arguments_of, expression, shifted
from graphrewrite.passes.stablehlo._sizes import Size
from graphrewrite.passes.stablehlo._translator import Translator
from graphrewrite.passes.stablehlo._views import View, limits_of
from graphrewrite.runtime.stablehlo.program import Operation, Region


class _Key(NamedTuple):
    values: View
    is_ascending: bool = False


def sort(t: Translator, op: Operation, *xs: View) -> list[View]:
    axis = op.attrs.get("dimension", -1) % xs[0].rank
    return _first(t, xs, _keys(t, op.regions[0], xs), axis, xs[0].dims[axis])


def top_k(
    t: Translator, op: Operation, x: View, k: View | None = None, *_shapes: View
) -> list[View]:
    attrs = op.attrs.get("composite_attributes") or op.attrs.get("mhlo.attributes") or op.attrs
    count, axis = t.elements(k)[0] if k and "k" not in attrs else attrs["k"], x.rank - 1
    index = _ranking(t, _Key(total_order(t, x)), axis, count)
    return [_taken(t, x, index, axis), index]


def approximate_top_k(t: Translator, op: Operation, *operands: View) -> list[View]:
    """Only a TPU approximates."""
    config, xs = op.attrs["mhlo.backend_config"], operands[: len(op.types)]
    if not config["aggregate_to_topk"]:
        raise Declined("the number of its results depends on the platform")
    keys = _keys(t, t.module.program.functions[op.attrs["called_computations"][0]], xs)
    count = config["top_k"] if "top_k" in config else t.elements(operands[2 * len(xs)])[0]
    return _first(t, xs, keys, config["reduction_dim"], count)


def _keys(t: Translator, comparator: Region, xs: Sequence[View]) -> list[_Key]:
    """Reads `f(a) < f(b) or (f(a) == f(b) and ...)`, and computes each `f` on the whole tensors."""
    comparisons, value = [], comparator.results[0]
    while (op := comparator.producer(value)) and op.name == "or":
        match expression(comparator, value):
            case ("or", (less, a, b), ("and", (equal, c, d), _)) if (a, b) == (c, d):
                rest = comparator.producer(op.operands[1])
                if rest and equal == "EQ" + less[2:]:
                    comparisons.append(op.operands[0])
                    value = rest.operands[1]
                    continue
        break
    t.apply(comparator, *(x for x in xs for _ in range(2)))
    return [_key(t, comparator, each) for each in (*comparisons, value)]


def _key(t: Translator, comparator: Region, value: int) -> _Key:
    match expression(comparator, value), comparator.producer(value):
        case ("LT" | "GT" | "LT!" | "GT!" as direction, a, b), Operation(operands=[operand, _]):
            sides = {argument % 2 for argument in arguments_of(a)}
            if len(sides) == 1 and shifted(a, -1 if 1 in sides else 1) == b:
                x = t.module.views[operand]
                if x.dtype.is_floating and "!" not in direction:
                    x = t.where(t.map("Equal", x, 0), 0, x)  # The two zeros are equal.
                return _Key(total_order(t, x), direction.startswith("LT") == (0 in sides))
    raise Declined("its comparator does not compare keys in turn")


def _first(
    t: Translator, xs: Sequence[View], keys: Sequence[_Key], axis: int, count: Size
) -> list[View]:
    """Sorts by each key in turn, from the least significant."""
    index = None
    for key in reversed(keys):
        length = count if key is keys[0] else xs[0].dims[axis]
        if index:
            key = key._replace(values=_taken(t, key.values, index, axis))
        ranking = _ranking(t, key, axis, length)
        index = _taken(t, index, ranking, axis) if index else ranking
    assert index
    return [_taken(t, x, index, axis) for x in xs]


def _ranking(t: Translator, key: _Key, axis: int, count: Size) -> View:
    x = key.values
    if x.dtype is DType.UINT64:
        x = t.map("BitwiseXor", t.cast(x, DType.INT64), limits_of(DType.INT64)[0])
    x = t.cast(x, DType.INT64 if x.dtype in (DType.INT64, DType.UINT32) else DType.INT32)
    x = t.map("Sub", -1, x) if key.is_ascending else x
    order = [*(other for other in x.order if other != axis), axis]
    _, index = t.emit("TopKV2", t.dense(x, order), t.size(count))
    return View.of(index, x.resized(axis, count).dims, order)


def _taken(t: Translator, x: View, index: View, axis: int) -> View:
    """As `numpy.take_along_axis`."""
    others = [other for other in x.varying if other != axis]
    flat, stride = index, x.dims[axis]
    for other in reversed(others):
        flat = t.map("AddV2", flat, t.map("Mul", positions(t, index.dims, other), stride))
        stride *= x.dims[other]
    layout = [*others, axis]
    table = t.reshaped(t.dense(x, layout), [x.dims[each] for each in layout], [stride])
    value = t.emit("GatherV2", table, t.operand(flat, flat.layout), 0)
    return View.of(value, index.dims, flat.layout)
