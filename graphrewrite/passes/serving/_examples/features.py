"""What both directions between tf.Examples and named inputs share: padding, and single values."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from graphrewrite import Builder, DType, EditError, Node, Tensor, UsageError, Value
from graphrewrite.display import listed
from graphrewrite.errors import suggestion
from graphrewrite.ir.types.tensors import Array

USUAL_PADDING = {DType.STRING: b"", DType.INT64: -1, DType.FLOAT32: math.nan}
LIST_FIELDS = {DType.STRING: "bytes_list", DType.INT64: "int64_list", DType.FLOAT32: "float_list"}
"""Where a tf.Example holds each type."""
_TESTS_PADDING = "_tests_padding"
"""Marks the node that compares a list with its padding. A parser can answer in its place."""


def check_names(option: str, given: Iterable[str], known: Collection[str], what: str) -> None:
    for name in (name for name in given if name not in known):
        hint = suggestion(name, known) or f" There are {listed(sorted(known), 10) or 'none'}."
        raise UsageError(f"{option} names '{name}', which is no {what}.{hint}")


def option_value(option: str, name: str, given: Any, dtype: DType, sizes: Collection[int]) -> Array:
    """A value that the user gave for a feature, as a flat array of one of some sizes."""
    try:
        items = np.asarray(given, object).ravel().tolist()
        if any(isinstance(item, str | bytes) != (dtype is DType.STRING) for item in items):
            items = [{"nan": math.nan, "inf": math.inf, "-inf": -math.inf}[item] for item in items]
        with np.errstate(over="raise"):
            array = Tensor(items, dtype).numpy()
    except (KeyError, TypeError, ValueError, FloatingPointError, EditError):
        raise UsageError(f"'{name}' is {dtype}, so its {option} cannot be {given!r}.") from None
    if array.size not in sizes or None in items:
        counts = " or ".join(map(str, sorted(set(sizes))))
        raise UsageError(f"The {option} of '{name}' must have {counts} values, unlike {given!r}.")
    return array


def is_padding(item: Any, padding: Array) -> bool:
    (value,) = padding.ravel().tolist()
    return bool(item == value or (item != item and value != value))


def add_padding_test(b: Builder, lists: Value, padding: Array) -> Value:
    is_nan = is_padding(math.nan, padding)
    test: Value = b.IsNan(lists) if is_nan else b.Equal(lists, b.constant(padding.reshape(())))
    test.node.attrs[_TESTS_PADDING] = True
    return test


def tests_for_padding(node: Node) -> bool:
    """Grappler may turn a marked Equal into a NotEqual, and keep the mark."""
    return node.op in ("IsNan", "Equal") and bool(node.attrs.get(_TESTS_PADDING))
