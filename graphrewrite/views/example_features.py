"""The features of the tf.Examples that a model takes, for `inspect`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.analysis.example_features import (
    FEATURE,
    FEATURE_DEFAULT,
    FEATURE_PADDING,
    Feature,
    trace_examples,
)
from graphrewrite.display import columns
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.saved_model.resources import nodes_needed
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Array, Tensor
from graphrewrite.views.words import shortened

_WIDEST_VALUE = 40


@dataclass(frozen=True, kw_only=True)
class FeatureSummary:
    input: str | None  # The key that takes the examples; None once the feature is an input itself.
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # In one example.
    is_required: bool
    default: tuple[Any, ...] | None = None
    padding: Any = None


def features_of(model: Model) -> list[FeatureSummary]:
    found: dict[str, FeatureSummary] = {}  # By their text, since NaN does not equal itself.
    for endpoint in endpoints_of(model):
        top = endpoint.top
        dense = {key: t.values[0] for key, t in top.inputs.items() if t.is_dense}
        strings = {key: value for key, value in dense.items() if value.dtype is DType.STRING}
        run = nodes_needed(top.output_values, fed=set(top.input_values)) if strings else ()
        own = [
            _of_input(key, value.node) for key, value in dense.items() if _is_feature(value.node)
        ]
        for key, value in strings.items():
            parsers = trace_examples(value, run, ()).parsers
            own += [_of_parser(key, feature) for each in parsers for feature in each.features]
        found |= {repr(each): each for each in own}
    return sorted(found.values(), key=lambda each: (each.input or "", each.name))


def feature_lines(features: Sequence[FeatureSummary], most: int | None) -> Iterator[str]:
    """Inputs that have the same features share their lines."""
    rows: dict[str | None, list[tuple[str, ...]]] = {}
    for each in features:
        row = (shortened(each.name, _WIDEST_VALUE), f"{each.dtype}{Shape(each.shape)}", _note(each))
        rows.setdefault(each.input, []).append(row)
    inputs: dict[tuple[bool, tuple[tuple[str, ...], ...]], list[str]] = {}
    for key, own in rows.items():
        inputs.setdefault((key is None, tuple(own)), []).append(f"'{key}'")
    for (are_inputs, shared), keys in inputs.items():
        yield "as inputs" if are_inputs else f"in the tf.Examples of {', '.join(keys)}"
        yield from (f"  {line}" for line in columns(shared[:most]))
        if most is not None and len(shared) > most:
            yield f"  and {len(shared) - most:,} more; --all lists them"


def _is_feature(node: Node) -> bool:
    return node.op == "Placeholder" and FEATURE in node.attrs


def _of_parser(key: str, feature: Feature) -> FeatureSummary:
    default = _items(feature.default)
    return FeatureSummary(
        input=key,
        name=feature.name,
        dtype=str(feature.dtype),
        shape=feature.shape.dims or (),
        is_required=not feature.is_optional,
        default=None if feature.is_list else default,
        padding=default[0] if default and feature.is_list else None,
    )


def _of_input(key: str, node: Node) -> FeatureSummary:
    marks = (node.attrs.get(name) for name in (FEATURE_DEFAULT, FEATURE_PADDING))
    default, padding = (_items(t.numpy()) if isinstance(t, Tensor) else None for t in marks)
    return FeatureSummary(
        input=None,
        name=key,
        dtype=str(node.outputs[0].dtype),
        shape=(node.outputs[0].shape.dims or ())[node.attrs[FEATURE] == "batch" :],
        is_required=True,
        default=default,
        padding=padding[0] if padding else None,
    )


def _items(array: Array | None) -> tuple[Any, ...] | None:
    """As JSON can hold them, with a float in its shortest form, and NaN as text."""

    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode("utf-8", "backslashreplace")
        if item.dtype.kind != "f":
            return item.item()
        return float(str(item)) if math.isfinite(item) else json.dumps(float(item))

    return None if array is None else tuple(map(plain, array.flat))


def _note(feature: FeatureSummary) -> str:
    def text(value: Any) -> str:
        quoted = json.dumps(value, ensure_ascii=False)
        bare = quoted if feature.dtype == "string" else quoted.replace('"', "")
        return shortened(bare, _WIDEST_VALUE)

    if feature.padding is not None:
        return f"list, padded with {text(feature.padding)}"
    if None in feature.shape:
        return "list"
    if feature.default is not None:
        is_uniform = len(set(map(repr, feature.default))) == 1
        return f"default {text(feature.default[0] if is_uniform else feature.default)}"
    return "required" if feature.is_required else "computed default"
