"""The named inputs and outputs of one graph."""

from __future__ import annotations

import copy
import keyword
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from graphrewrite.errors import UsageError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime.schema import Proto


@dataclass(eq=False)
class IOTensor:
    """One input or output."""

    values: tuple[Value, ...]
    """One if dense, else the components."""
    shape: Shape
    is_dense: bool = True
    stored: Proto | None = None
    """The TensorInfo that described it, so that all we do not model passes through."""
    default: Proto | None = None
    """The TensorProto that a signature has for an input which a request leaves out."""

    @staticmethod
    def of(value: Value, shape: Shape | None = None) -> IOTensor:
        return IOTensor((value,), value.shape if shape is None else shape)

    def with_values(self, values: Sequence[Value]) -> IOTensor:
        """A tensor of the same type and shape, made of other values."""
        stored = copy.copy(self.stored)
        if stored is not None:
            _rename(stored, iter(values))
        return IOTensor(tuple(values), self.shape, self.is_dense, stored, self.default)


@dataclass(eq=False)
class EndpointIO:
    """How a loader calls a graph. The dicts are edited freely, and written back by their owner."""

    graph: Graph
    inputs: dict[str, IOTensor] = field(default_factory=dict)
    outputs: dict[str, IOTensor] = field(default_factory=dict)

    @property
    def input_values(self) -> list[Value]:
        return _values(self.inputs.values())

    @property
    def output_values(self) -> list[Value]:
        return _values(self.outputs.values())

    @property
    def nodes(self) -> list[Node]:
        return [value.node for value in (*self.input_values, *self.output_values)]

    def follow(self, old: Value, new: Value) -> None:
        """Replaces `old` with `new` in every dense input and output."""
        for tensor in (*self.inputs.values(), *self.outputs.values()):
            if tensor.is_dense and tensor.values == (old,):
                tensor.values = (new,)


def parameter_name(key: str) -> str:
    """The Python parameter that `tf.saved_model.load` makes of an input key."""
    name = "".join(character if character.isalnum() else "_" for character in key)
    return name if name[:1].isalpha() else f"arg_{name}"


def check_input_keys(keys: Collection[str], new: Collection[str]) -> None:
    """Refuses new keys with which `tf.saved_model.load` would fail, or swap two inputs."""
    names = [parameter_name(key) for key in sorted(keys)]
    sort_alike = names == sorted(set(names))
    for key in new:
        name = parameter_name(key)
        if keyword.iskeyword(name) or name == "self" or not name.isidentifier():
            raise UsageError(f"tf.saved_model.load cannot take '{key}' as an input's name.")
        for other in () if sort_alike else keys:
            theirs = parameter_name(other)
            if other != key and (theirs == name or (theirs < name) != (other < key)):
                raise UsageError(
                    f"tf.saved_model.load would mix up the inputs '{key}' and '{other}'. "
                    "Use only letters, digits and underscores."
                )


def _values(tensors: Iterable[IOTensor]) -> list[Value]:
    return [value for tensor in tensors for value in tensor.values]


def _rename(info: Proto, values: Iterator[Value]) -> None:
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            setattr(info.coo_sparse, f"{part}_tensor_name", next(values).name)
    elif info.HasField("composite_tensor"):
        for component in info.composite_tensor.components:
            _rename(component, values)
    else:
        info.name = next(values).name
