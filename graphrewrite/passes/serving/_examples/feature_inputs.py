"""The inputs that take the place of one input of tf.Examples."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphrewrite import Builder, Graph, Shape, Tensor, UsageError
from graphrewrite.analysis.example_features import (
    FEATURE,
    FEATURE_DEFAULT,
    FEATURE_PADDING,
    FEATURE_SOURCE,
    Feature,
)
from graphrewrite.ir.saved_model.endpoint_io import check_input_keys, parameter_name
from graphrewrite.ir.types.names import legal_name
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.serving._examples.features import (
    LIST_FIELDS,
    USUAL_PADDING,
    add_padding_test,
    is_padding,
    option_value,
)
from graphrewrite.passes.serving._examples.replace_parsers import Column
from graphrewrite.runtime import schema


@dataclass(frozen=True)
class FeatureInput:
    """One feature, as all the parsers of an input read it."""

    feature: Feature
    default: Array | None
    padding: Array | None

    @staticmethod
    def of(readings: Sequence[Feature], padding: Mapping[str, Any]) -> FeatureInput:
        first = min(readings, key=lambda each: each.shape.rank or 0)
        for other in readings:
            if _form(other) != _form(first):
                raise UsageError(
                    f"One parser reads the feature '{first.name}' as {_described(first)}, and "
                    f"another as {_described(other)}. No one input can stand for both."
                )
        if first.kind == "dense":
            agree = all(_items(other.default) == _items(first.default) for other in readings)
            default = first.default if agree else None
            return FeatureInput(first, *((None, default) if first.is_list else (default, None)))
        given = padding.get(first.name, USUAL_PADDING[first.dtype])
        if given is None:
            return FeatureInput(first, None, None)
        return FeatureInput(
            first, None, option_value("padding", first.name, given, first.dtype, [1])
        )

    @property
    def drops_padding(self) -> bool:
        return self.feature.kind != "dense" and self.padding is not None

    def add_to(self, graph: Graph, key: str, batch: Sequence[int | None], source: str) -> Column:
        dims = self.feature.shape.dims or ()
        attrs = {"dtype": self.feature.dtype, "shape": Shape([*batch, *dims])}
        node = graph.add("Placeholder", name=legal_name(key), attrs=attrs)
        node.attrs[FEATURE] = "batch" if batch else "single"
        node.attrs[FEATURE_SOURCE] = source
        for name, array in ((FEATURE_DEFAULT, self.default), (FEATURE_PADDING, self.padding)):
            if array is not None:
                node.attrs[name] = Tensor(array)
        if self.padding is None or not self.drops_padding:
            return Column(node.outputs[0], dims)
        test = add_padding_test(Builder(graph), node.outputs[0], self.padding)
        return Column(node.outputs[0], dims, test)

    def rows_of(self, records: Sequence[bytes]) -> list[list[Any]]:
        """The feature's values in each serialized example. Raises ValueError as a parser fails."""
        rows = []
        for record in records:
            try:
                stored = schema.Example.FromString(record).features.feature.get(self.feature.name)
            except DecodeError:
                raise ValueError("it is no tf.Example") from None
            kind = None if stored is None else stored.WhichOneof("kind")
            if kind not in (None, LIST_FIELDS[self.feature.dtype]):
                raise ValueError("a feature has another type")
            missing = [] if self.default is None else self.default.tolist()
            rows.append(list(getattr(stored, kind).value) if kind else missing)
        return rows

    def loses_data(self, rows: Sequence[Sequence[Any]]) -> bool:
        """Whether one of some lists ends in what now counts as padding."""
        padding = self.padding if self.drops_padding else None
        return padding is not None and any(is_padding(row[-1], padding) for row in rows if row)

    def stack(self, rows: Sequence[list[Any]], batch: Sequence[int]) -> Tensor:
        """Raises ValueError if the rows do not fit."""
        dims, width = self.feature.shape.dims or (), max(map(len, rows), default=0)
        if self.padding is not None:
            rows = [row + self.padding.tolist() * (width - len(row)) for row in rows]
        if any(len(row) != width for row in rows):
            raise ValueError("the lists differ in length")
        step = math.prod(size for size in dims if size is not None) or 1
        shape = [*batch, *(width // step if size is None else size for size in dims)]
        return Tensor(np.array(rows, self.feature.dtype.numpy).reshape(shape))


def input_keys(names: Sequence[str], others: Collection[str], *, is_bare: bool) -> list[str]:
    """The names themselves, as far as every loader takes them beside the other inputs."""

    def distinct(wanted: Sequence[str]) -> list[str]:
        taken = {"self", *map(parameter_name, others)}
        keys = []
        for key in wanted:
            while parameter_name(key) in taken or keyword.iskeyword(key):
                key += "_"
            taken.add(parameter_name(key))
            keys.append(key)
        return keys

    if is_bare:
        return distinct([legal_name(name) for name in names])
    keys = distinct([name or "unnamed" for name in names])
    try:
        check_input_keys([*keys, *others], keys)
    except UsageError:
        keys = distinct([parameter_name(re.sub(r"\W", "_", key, flags=re.ASCII)) for key in keys])
        check_input_keys([*keys, *others], keys)
    return keys


def _form(feature: Feature) -> object:
    if feature.kind != "dense":
        return feature.dtype
    if feature.is_list:
        return feature.dtype, feature.shape, _items(feature.default)
    return feature.dtype, feature.shape.size


def _items(array: Array | None) -> str:
    """As text, in which NaN equals itself."""
    return repr(None if array is None else array.tolist())


def _described(feature: Feature) -> str:
    padding = f", padded with {_items(feature.default)}" * feature.is_list
    return f"{feature.kind} {feature.dtype}{feature.shape}{padding * (feature.kind == 'dense')}"
