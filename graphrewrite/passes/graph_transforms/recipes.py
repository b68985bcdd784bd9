"""Reads a recipe of TensorFlow's Graph Transform Tool, and spells it as a pipeline of ours."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from graphrewrite import UsageError
from graphrewrite.errors import suggestion

ValueT = TypeVar("ValueT")

_SPACE = r"(?:\s|\\(?=\s|$))*"  # Scripts keep their line continuations inside the quotes.
_TRANSFORM = re.compile(
    rf"""{_SPACE}(\w+)(?:\s*\(((?:"[^"]*"|'[^']*'|[^"'()])*)\))?{_SPACE},?{_SPACE}"""
)
_PARAMETER = re.compile(rf"""{_SPACE}(\w+)\s*=\s*("[^"]*"|'[^']*'|[^\s,"'\\]+){_SPACE},?{_SPACE}""")

_QUANTIZING = "Quantize with TFLite's converter, or shrink the file with the pass compress_weights."
_REPLACED = {
    **dict.fromkeys(("quantize_nodes", "freeze_requantization_ranges"), _QUANTIZING),
    "merge_adjacent_requantizes": _QUANTIZING,
    "remove_redundant_quantizations": _QUANTIZING,
    **dict.fromkeys(
        (
            "fuse_convolutions",
            "fuse_resize_and_conv",
            "fuse_resize_pad_and_conv",
            "fuse_pad_and_conv",
        ),
        "TensorFlow fuses kernels as it loads a graph, and the preset serve does the rest.",
    ),
    **dict.fromkeys(
        ("fuse_remote_graph", "place_remote_graph_arguments"),
        "Use `graphrewrite convert` and a TFLite delegate.",
    ),
    "insert_logging": "Make the tensors outputs with the pass expose.",
    "sparsify_gather": "Shrink embedding tables with the pass compress_weights.",
    "backport_tensor_array_v3": "No supported TensorFlow needs it. For converters, use portable.",
    "remove_ema": "Use the pass freeze_variables, which drops what only training needs.",
}


@dataclass(frozen=True)
class Transform:
    """One step of a recipe."""

    name: str
    pipeline: str
    ignores_errors: bool
    unused_parameters: tuple[str, ...]


def parse_transforms(text: str) -> list[Transform]:
    transforms = []
    for name, listed in _scan(_TRANSFORM, text, "transform"):
        if name not in _PIPELINES:
            hint = f" {_REPLACED[name]}" if name in _REPLACED else suggestion(name, _PIPELINES)
            raise UsageError(f"The transform '{name}' is not supported.{hint}")
        given = _Parameters(name, listed or "")
        ignores_errors = given.one("ignore_errors", _boolean) or False
        pipeline = _PIPELINES[name](given)
        transforms.append(Transform(name, pipeline, ignores_errors, tuple(given.unread)))
    if not transforms:
        raise UsageError("--transforms names no transform.")
    return transforms


def _scan(pattern: re.Pattern[str], text: str, what: str) -> Iterator[tuple[str, str]]:
    position, text = 0, text.strip()
    while position < len(text):
        if not (found := pattern.match(text, position)):
            raise UsageError(
                f"Expected a {what} at '{text[position:][:40]}'. Write a recipe like "
                "'remove_nodes(op=Identity) strip_unused_nodes(shape=\"1,8\")'."
            )
        position = found.end()
        yield found[1], found[2]


class _Parameters:
    def __init__(self, transform: str, text: str) -> None:
        self._transform = transform
        self.unread: dict[str, list[str]] = {}
        for name, value in _scan(_PARAMETER, text, f"parameter of {transform}"):
            self.unread.setdefault(name, []).append(value[1:-1] if value[0] in "\"'" else value)

    def all(self, name: str, parse: Callable[[str], ValueT]) -> list[ValueT]:
        texts = self.unread.pop(name, [])
        try:
            return list(map(parse, texts))
        except ValueError:
            raise self.error(f"cannot take {name}={', '.join(texts)}") from None

    def one(self, name: str, parse: Callable[[str], ValueT]) -> ValueT | None:
        if len(values := self.all(name, parse)) > 1:
            raise self.error(f"takes '{name}' only once")
        return values[0] if values else None

    def required(self, name: str) -> str:
        if (value := self.one(name, str)) is None:
            raise self.error(f"needs the parameter '{name}'")
        return value

    def error(self, complaint: str) -> UsageError:
        return UsageError(f"The transform {self._transform} {complaint}.")


def _boolean(text: str) -> bool:
    return bool(["false", "0", "true", "1"].index(text.lower()) // 2)


def _shape(text: str) -> list[int]:
    return [int(size) for size in text.split(",") if size.strip()]


def _call(name: str, /, **options: Any) -> str:
    listed = ", ".join(f"{key}={value!r}" for key, value in options.items() if value is not None)
    return f"{name}({listed})" if listed else name


def _strip_unused_nodes(given: _Parameters) -> str:
    for name in ("type", "type_for_name"):  # The graph knows each input's dtype.
        given.all(name, str)
    names, shapes = given.all("name", str), given.all("shape_for_name", _shape)
    if shapes and len(shapes) != len(names):
        raise given.error("needs one 'shape_for_name' for each 'name'")
    by_name = dict(zip(names, shapes, strict=False))
    return _call("strip_unused_nodes", shapes=by_name or None, shape=given.one("shape", _shape))


def _remove_nodes(given: _Parameters) -> str:
    if not (ops := given.all("op", str)):
        raise given.error("needs the parameter 'op'")
    return _call("remove_nodes", ops=ops, max_inputs=given.one("max_inputs", int))


def _fold_constants(given: _Parameters) -> str:
    if set(given.all("exclude_op", str)) - {"Dequantize"}:  # That one is never folded.
        raise given.error("cannot exclude any op but Dequantize")
    limit = given.one("max_constant_size_in_bytes", int)
    steps = [_call("fold_constants", max_growth_bytes=limit, trust_batch_size=True), "prune"]
    if given.one("clear_output_shapes", _boolean) is not False:
        steps.append(_call("remove_attribute", attribute="_output_shapes"))
    return ",".join(steps)


def _set_device(given: _Parameters) -> str:
    step = _call("set_device", device=given.required("device"))
    keeps_placed = given.one("if_default", _boolean) or given.one("is_default", _boolean)
    return step if keeps_placed else f"clear_devices,{step}"


_PIPELINES: dict[str, Callable[[_Parameters], str]] = {
    "add_default_attributes": lambda given: "add_default_attrs",
    "backport_concatv2": lambda given: "backport_concat",
    "flatten_atrous_conv": lambda given: "flatten_atrous_convs",
    "fold_batch_norms": lambda given: "fold_batch_norms",
    "fold_constants": _fold_constants,
    "fold_old_batch_norms": lambda given: "fold_batch_norms",
    "inline_partitionedcall": lambda given: "inline_functions",
    "merge_duplicate_nodes": lambda given: "merge_duplicates",
    "obfuscate_names": lambda given: "obfuscate_names",
    "quantize_weights": lambda given: _call(
        "quantize_weights", minimum_size=given.one("minimum_size", int)
    ),
    "remove_attribute": lambda given: _call(
        "remove_attribute", attribute=given.required("attribute_name"), op=given.one("op_name", str)
    ),
    "remove_control_dependencies": lambda given: "remove_control_dependencies",
    "remove_device": lambda given: "clear_devices",
    "remove_nodes": _remove_nodes,
    "rename_attribute": lambda given: _call(
        "rename_attribute",
        old=given.required("old_attribute_name"),
        new=given.required("new_attribute_name"),
        op=given.one("op_name", str),
    ),
    "rename_node": lambda given: _call(
        "rename_node", old=given.required("old_node_name"), new=given.required("new_node_name")
    ),
    "rename_op": lambda given: _call(
        "rename_op", old=given.required("old_op_name"), new=given.required("new_op_name")
    ),
    "round_weights": lambda given: _call("round_weights", num_steps=given.one("num_steps", int)),
    "set_device": _set_device,
    "sort_by_execution_order": lambda given: "sort_by_execution_order",
    "strip_unused_nodes": _strip_unused_nodes,
}
