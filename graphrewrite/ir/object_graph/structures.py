"""StructuredValue messages: the nests of specs that describe a function's arguments and results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, write_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

Path = tuple[str | int, ...]


def encode(item: Any) -> Proto:
    """A nest of tuples, lists and dicts, whose leaves are None, strings and StructuredValues."""
    value = schema.StructuredValue()
    if item is None:
        value.none_value.SetInParent()
    elif isinstance(item, str):
        value.string_value = item
    elif isinstance(item, Mapping):
        value.dict_value.SetInParent()
        for key, child in item.items():
            value.dict_value.fields[key].CopyFrom(encode(child))
    elif isinstance(item, list | tuple):
        sequence = value.list_value if isinstance(item, list) else value.tuple_value
        sequence.SetInParent()
        sequence.values.extend(map(encode, item))
    else:
        value.CopyFrom(item)
    return value


def tensor_spec(dtype: DType | None, shape: Shape, name: str = "") -> Proto:
    value = schema.StructuredValue()
    value.tensor_spec_value.name, value.tensor_spec_value.dtype = name, dtype or 0
    write_shape(shape, value.tensor_spec_value.shape)
    return value


def spec_of(info: Proto, name: str) -> Proto:
    """The spec for a TensorInfo of a SignatureDef."""
    value = schema.StructuredValue()
    shape = info.tensor_shape if info.HasField("tensor_shape") else _unknown_shape()
    if info.HasField("composite_tensor"):
        value.type_spec_value.CopyFrom(info.composite_tensor.type_spec)
    elif info.HasField("coo_sparse"):
        spec = value.type_spec_value
        spec.type_spec_class, spec.type_spec_class_name = (
            spec.SPARSE_TENSOR_SPEC,
            "SparseTensorSpec",
        )
        spec.num_flat_components = 3
        spec.type_state.tuple_value.values.add(tensor_shape_value=shape)
        spec.type_state.tuple_value.values.add(tensor_dtype_value=info.dtype)
    else:
        value.tensor_spec_value.name, value.tensor_spec_value.dtype = name, info.dtype
        value.tensor_spec_value.shape.CopyFrom(shape)
    return value


def function_spec(positional: Sequence[str] = (), keywords: Sequence[str] = ()) -> Proto:
    """The FunctionSpec of a Python function with these parameters."""
    spec = schema.FunctionSpec(input_signature=encode(None))
    arguments = spec.fullargspec.named_tuple_value
    arguments.name = "FullArgSpec"
    fields: dict[str, Any] = {
        "args": list(positional),
        "varargs": None,
        "varkw": None,
        "defaults": None,
    }
    fields |= {"kwonlyargs": list(keywords), "kwonlydefaults": None, "annotations": {}}
    for key, item in fields.items():
        arguments.values.add(key=key, value=encode(item))
    return spec


def positional_parameters(spec: Proto) -> list[str]:
    pairs = spec.fullargspec.named_tuple_value.values
    names = [v.string_value for p in pairs if p.key == "args" for v in p.value.list_value.values]
    return names[1:] if spec.is_method or names[:1] == ["self"] else names


def leaves(value: Proto, path: Path = ()) -> Iterator[tuple[Path, Proto]]:
    """The leaves in the order of `tf.nest.flatten`, with the keys and indices that lead there."""
    children: Sequence[tuple[str | int, Proto]]
    match kind := value.WhichOneof("kind"):
        case "list_value" | "tuple_value":
            children = list(enumerate(getattr(value, kind).values))
        case "dict_value":
            children = [
                (key, value.dict_value.fields[key]) for key in sorted(value.dict_value.fields)
            ]
        case "named_tuple_value":
            children = [(pair.key, pair.value) for pair in value.named_tuple_value.values]
        case _:
            yield path, value
            return
    for key, child in children:
        yield from leaves(child, (*path, key))


def tensor_count(leaf: Proto) -> int:
    """How many arguments or results a leaf stands for. A Python value stands for none."""
    if leaf.HasField("type_spec_value"):
        return leaf.type_spec_value.num_flat_components or 1
    return int(leaf.HasField("tensor_spec_value"))


def _unknown_shape() -> Proto:
    return schema.TensorShapeProto(unknown_rank=True)
