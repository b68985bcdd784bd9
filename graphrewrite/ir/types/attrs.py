"""Attributes as Python values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, read_shape, write_shape
from graphrewrite.ir.types.tensors import Tensor, is_lazy, wrap_tensor, write_tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class FunctionRef:
    """The value of a `func` attribute: a function's name, and the attributes to call it with."""

    name: str
    """The name of a function in the library."""
    attrs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The values for the attributes of a generic function."""


@dataclass(frozen=True)
class AttrVariable:
    """An attribute such as `$T`, which the caller of a generic function decides."""

    name: str


class _MissingAttr(EditError, KeyError):
    """A damaged node lacks an attribute that its op requires."""

    __str__ = EditError.__str__


class AttrOwner(Protocol):
    def _attr_map(self) -> Proto: ...
    def _attr_defaults(self) -> Mapping[str, Proto]: ...
    def _attr_kind(self, name: str) -> str | None: ...
    def _read_attr(self, name: str, stored: Proto) -> Any: ...
    def _write_attr(self, name: str, value: Any) -> None: ...


class Attrs(MutableMapping[str, Any]):
    """The attributes of a node or function, with the op's defaults filled in.

    A value is a bool, int, float, str, `DType`, `Shape`, `Tensor` or `FunctionRef`, or a new list
    of these. Deleting an attribute that has a default goes back to the default.
    """

    __slots__ = ("_owner",)

    def __init__(self, owner: AttrOwner) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        stored = self._owner._attr_map()
        kind = self._owner._attr_kind(name)
        if name in stored:  # Subscripting a message map would insert.
            if kind and not is_of_kind(stored[name], kind):
                raise EditError(f"the attribute '{name}' is not of type {kind}")
            value = self._owner._read_attr(name, stored[name])
            return [] if kind and value is None else value
        if kind and name not in self._owner._attr_defaults():
            raise _MissingAttr(f"the attribute '{name}' is missing")
        return decode(self._owner._attr_defaults()[name])

    def get(self, name: str, default: Any = None) -> Any:
        """The attribute, or `default` if neither the node nor its op gives it a value."""
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        """Deletes the attribute and returns it, or else the default."""
        return super().pop(name) if name in self or not default else default[0]

    def __contains__(self, name: object) -> bool:
        return name in self._owner._attr_map() or name in self._owner._attr_defaults()

    def __setitem__(self, name: str, value: Any) -> None:
        if value is None:
            raise EditError(f"the attribute '{name}' cannot be None")
        self._owner._write_attr(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._owner._write_attr(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._owner._attr_map(), *self._owner._attr_defaults()}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def stored(self) -> dict[str, Any]:
        """The attributes that the model stores, without the defaults."""
        stored = self._owner._attr_map()
        return {name: self._owner._read_attr(name, stored[name]) for name in sorted(stored)}


_DECODERS: dict[str, Any] = {
    # Most strings are text; the escapes let the others come back byte for byte.
    "s": lambda data: data.decode("utf-8", "surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": DType,
    "shape": read_shape,
    "tensor": wrap_tensor,
    "func": lambda ref: FunctionRef(ref.name, {k: decode(ref.attr[k]) for k in sorted(ref.attr)}),
    "placeholder": AttrVariable,
}

_FIELD_OF_KIND = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_FIELD_OF_CLASS: dict[Any, str] = {
    (bool, np.bool_): "b",
    (DType, np.dtype): "type",
    (int, np.integer): "i",
    (float, np.floating): "f",
    (str, bytes): "s",
    Shape: "shape",
    (Tensor, np.ndarray): "tensor",
    FunctionRef: "func",
    AttrVariable: "placeholder",
}


def decode(attr: Proto) -> Any:
    which = attr.WhichOneof("value")
    if which == "list":
        return [_DECODERS[f.name](item) for f, items in attr.list.ListFields() for item in items]
    return _DECODERS[which](getattr(attr, which)) if which else None


def is_of_kind(attr: Proto, kind: str) -> bool:
    """Whether an AttrValue has the type that an op declares, such as "list(int)"."""
    which = attr.WhichOneof("value")
    if which == "placeholder":
        return True
    if not kind.startswith("list("):
        return which == _FIELD_OF_KIND.get(kind, kind)
    if which != "list":
        return which is None  # Old writers left an empty list unset.
    item = kind[len("list(") : -1]
    return all(field.name == _FIELD_OF_KIND.get(item, item) for field, _ in attr.list.ListFields())


def encode(name: str, value: Any, kind: str | None = None) -> Proto:
    """An AttrValue. `kind` is the type that the op declares, such as "list(int)", where known."""
    attr = schema.AttrValue()
    if isinstance(value, AttrVariable):
        kind = None
    try:
        if kind.startswith("list(") if kind else isinstance(value, list | tuple):
            if isinstance(value, str | bytes):
                raise TypeError("it is not a list")
            attr.list.SetInParent()
            for item in value:
                which, converted = _convert(item, kind and kind[len("list(") : -1])
                getattr(attr.list, which).append(converted)
        else:
            which, converted = _convert(value, kind)
            attr = schema.AttrValue(**{which: converted})
    except (TypeError, ValueError, KeyError) as error:
        wanted = f" of type {kind}" if kind else ""
        raise EditError(f"{value!r} does not suit the attribute '{name}'{wanted}") from error
    return attr


def _convert(value: Any, kind: str | None) -> tuple[str, Any]:
    """The AttrValue field for a single value, and what to put there."""
    if kind:
        which = _FIELD_OF_KIND.get(kind, kind)
    else:
        fits = (field for types, field in _FIELD_OF_CLASS.items() if isinstance(value, types))
        which = next(fits, "")
    match which, value:
        case "s", str():
            return which, value.encode("utf-8", "surrogateescape")
        case "s", bytes():
            return which, value
        case "b", bool() | np.bool_():
            return which, bool(value)
        case "i", int() | np.integer():
            return which, int(value)
        case "f", int() | float() | np.number():
            return which, float(value)
        case "type", _:
            value = getattr(value, "as_datatype_enum", value)  # Such as `tf.float32`.
            return which, int(value if isinstance(value, int) else DType.from_numpy(value))
        case "shape", Shape() | Sequence() | None:
            shape = schema.TensorShapeProto()
            write_shape(value if isinstance(value, Shape) else Shape(value), shape)
            return which, shape
        case "tensor", _:
            tensor = value if isinstance(value, Tensor) else Tensor(value)
            if not is_lazy(tensor):
                return which, tensor._proto
            proto = schema.TensorProto()
            write_tensor(tensor, proto)
            return which, proto
        case "func", FunctionRef():
            attrs = {key: encode(key, item) for key, item in value.attrs.items()}
            return which, schema.NameAttrList(name=value.name, attr=attrs)
        case "func", str():
            return which, schema.NameAttrList(name=value)
        case "placeholder", AttrVariable():
            return which, value.name
    raise TypeError(value)


def functions_named_in(attrs: Proto) -> list[str]:
    """The functions that a map of AttrValues names, at any depth, once for each mention."""
    names = []
    pending = [attrs]
    while pending:
        for attr in pending.pop().values():
            which = attr.WhichOneof("value")
            if which in ("func", "list"):
                for ref in attr.list.func if which == "list" else [attr.func]:
                    names.append(ref.name)
                    pending.append(ref.attr)
    return sorted(names)
