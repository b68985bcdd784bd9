"""The inputs that become the features of a tf.Example, and the parser that computes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrewrite import Builder, DType, Shape, Tensor, Value
from graphrewrite.analysis.example_features import FEATURE, FEATURE_DEFAULT, FEATURE_PADDING
from graphrewrite.ir.query.node_facts import outputs_by_port
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.types.shapes import completed
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.serving._examples.features import (
    LIST_FIELDS,
    is_padding,
    option_value,
    tests_for_padding,
)
from graphrewrite.runtime.schema import Proto


class ParsedInput:
    """An input that is to be a feature."""

    def __init__(self, name: str, tensor: IOTensor) -> None:
        self.name, self.values = name, tensor.values
        self.is_sparse = tensor.stored is not None and tensor.stored.HasField("coo_sparse")
        self._is_dense = tensor.is_dense
        value = self.values[self.is_sparse]
        self.dtype, marks = DType(value.dtype or 0), value.node.attrs
        self.was_feature = FEATURE in marks
        self.shape = completed(tensor.shape, value.shape) if tensor.is_dense else tensor.shape
        dims, rank = self.shape.dims or (), int(marks.get(FEATURE) != "single")
        self.batch, self.dims = dims[:rank], dims[rank:]
        recorded = (marks.get(name) for name in (FEATURE_DEFAULT, FEATURE_PADDING))
        self.default, self.padding = (
            t.numpy() if isinstance(t, Tensor) else None for t in recorded
        )
        self.padding_tests = list(filter(tests_for_padding, value.consumers))

    @property
    def stored_type(self) -> DType:
        if self.dtype.is_floating or self.dtype is DType.STRING:
            return DType.FLOAT32 if self.dtype.is_floating else DType.STRING
        return DType.INT64

    @property
    def is_list(self) -> bool:
        return self.is_sparse or None in self.dims

    @property
    def is_scalar(self) -> bool:
        """Whether it holds one value for a whole request."""
        return self.shape.rank == 0 and not self.was_feature

    def why_no_feature(self) -> str | None:
        dtype = self.dtype
        if not (self._is_dense or self.is_sparse):
            return "it is a composite tensor"
        if not (dtype.is_floating or dtype.is_integer or dtype in (DType.BOOL, DType.STRING)):
            return f"a tf.Example cannot hold {dtype}"
        if self.shape.rank is None or self.is_scalar:
            return f"its shape, {self.shape}, has no batch axis"
        if self.is_sparse and self.dims != (None,):
            return f"it is a sparse {self.shape}, and not a batch of lists"
        if None in self.dims[1:] or 0 in self.dims:
            return f"a flat list of values does not tell its shape, {self.shape}"
        return None

    def take_options(self, defaults: Mapping[str, Any], padding: Mapping[str, Any]) -> None:
        name, dtype = self.name, self.stored_type
        if name in defaults:
            size = math.prod(size or 1 for size in self.dims)
            given = option_value("default", name, defaults[name], dtype, [1, size])
            self.default = np.resize(given, size)
        if name in padding:
            self.padding = option_value("padding", name, padding[name], dtype, [1])

    @property
    def is_parsed_densely(self) -> bool:
        return not self.is_list or (self.padding is not None and not self.padding_tests)

    def write(self, row: Array, feature: Proto) -> None:
        """Puts the values of one example into a tf.train.Feature."""
        items = np.asarray(row, self.dtype.numpy).astype(self.stored_type.numpy).ravel().tolist()
        while self.padding_tests and items and self._is_padding(items[-1]):
            items.pop()
        getattr(feature, LIST_FIELDS[self.stored_type]).value.extend(items)

    def _is_padding(self, item: Any) -> bool:
        return self.padding is not None and is_padding(item, self.padding)


def add_parser(b: Builder, examples: Value, inputs: Sequence[ParsedInput]) -> dict[Value, Value]:
    """Parses a vector of examples. Gives what replaces each input, and each test for padding."""
    dense = [each for each in inputs if each.is_parsed_densely]
    sparse = [each for each in inputs if not each.is_parsed_densely]
    keys = ([each.name.encode() for each in group] for group in ([], sparse, dense, []))
    operands = [examples, *(b.constant(np.array(each, object)) for each in keys)]
    attrs = {
        "num_sparse": len(sparse),
        "sparse_types": [each.stored_type for each in sparse],
        "Tdense": [each.stored_type for each in dense],
        "dense_shapes": [Shape(each.dims) for each in dense],
        "ragged_value_types": [],
        "ragged_split_types": [],
    }
    defaults = [b.constant(_dense_default(each)) for each in dense]
    parser = b.graph.add("ParseExampleV2", operands + defaults, name="ParseExample", attrs=attrs)
    ports, new = outputs_by_port(parser), dict[Value, Value]()
    for each, values in zip(dense, ports.get("dense_values", ()), strict=True):
        new[each.values[0]] = _unbatched(b, each, _cast(b, each, values))
    for at, each in enumerate(sparse):
        indices, values, shape = (ports[f"sparse_{p}"][at] for p in ("indices", "values", "shapes"))
        if each.is_sparse:
            new |= zip(each.values, (indices, _cast(b, each, values), shape), strict=True)
            continue
        if each.padding is None:
            lists = _equally_long(b, each, values, shape)
        else:
            lists = b.SparseToDense(indices, shape, values, b.constant(each.padding.reshape(())))
            # The parser knows where each list ends, even one that ends in the padding value.
            is_absent = _unbatched(b, each, b.SparseToDense(indices, shape, False, True))
            new |= {test.outputs[0]: is_absent for test in each.padding_tests}
        new[each.values[0]] = _unbatched(b, each, _cast(b, each, lists))
    return new


def _dense_default(each: ParsedInput) -> Array:
    if each.is_list and each.padding is not None:
        return each.padding.reshape(())
    if each.default is None:
        return np.empty(0, each.stored_type.numpy)
    return each.default.reshape([size or 1 for size in each.dims])


def _equally_long(b: Builder, each: ParsedInput, values: Value, shape: Value) -> Value:
    """Only the model's author knows which padding it ignores, so without one there is none."""
    count, width = b.Unpack(shape, num=2)
    is_full = b.Equal(b.Size(values, out_type=DType.INT64), b.Mul(count, width))
    values = _checked(b, values, is_full, f"The lists of {each.name} differ in length.")
    inner = [size or 1 for size in each.dims[1:]]
    lists: Value = b.Reshape(values, [count, b.FloorDiv(width, math.prod(inner)), *inner])
    return lists


def _cast(b: Builder, each: ParsedInput, values: Value) -> Value:
    if each.dtype is each.stored_type:
        return values
    cast: Value = b.Cast(values, DstT=each.dtype)
    if each.dtype.is_floating:
        return cast
    fits = b.All(b.Reshape(b.Equal(b.Cast(cast, DstT=DType.INT64), values), [-1]), 0)
    return _checked(b, cast, fits, f"A value of {each.name} does not fit {each.dtype}.")


def _checked(b: Builder, value: Value, condition: Value, message: str) -> Value:
    check = b.graph.add("Assert", [condition, b.constant(message)], name="ParseExample/Assert")
    checked: Value = b.Identity(value)
    checked.node.add_control_inputs([check])
    return checked


def _unbatched(b: Builder, each: ParsedInput, values: Value) -> Value:
    result: Value = values if each.batch else b.Squeeze(values, squeeze_dims=[0])
    return result
