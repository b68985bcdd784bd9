"""A model's signatures, to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn, TypeAlias, TypeVar

from graphrewrite.errors import EditError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import tensor_names
from graphrewrite.ir.types.dtypes import REF_OFFSET, DType
from graphrewrite.ir.types.shapes import Shape, read_shape
from graphrewrite.runtime.schema import Proto

ItemT = TypeVar("ItemT")

INTERNAL_PREFIX = "__saved_model_"

TensorKind: TypeAlias = Literal["dense", "sparse", "composite"]
_KIND_OF_ENCODING: dict[str, TensorKind] = {"coo_sparse": "sparse", "composite_tensor": "composite"}


@dataclass(frozen=True, kw_only=True)
class SignatureTensor:
    """An input or output of a signature."""

    kind: TensorKind
    values: tuple[Value, ...]
    """One if dense; indices, values and shape if sparse; else the components."""
    dtype: DType
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Signature:
    """One way to call a model: its inputs and outputs by key, and TF Serving's method."""

    inputs: Mapping[str, SignatureTensor]
    outputs: Mapping[str, SignatureTensor]
    method_name: str


class ReadOnly(dict[str, ItemT]):
    """A snapshot, which refuses the edits that would not reach the model."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise EditError(
            "signatures cannot be edited in place; call `model.set_signature` or "
            "`model.remove_signature`"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, ItemT]]]:
        return dict, (dict(self),)  # A copy belongs to whoever made it.


def read_signatures(model: Module) -> dict[str, Signature]:
    graph, meta_graph = model._graph, model._meta_graph
    if meta_graph is None:
        return {}

    def tensors(infos: Proto) -> Mapping[str, SignatureTensor]:
        return ReadOnly({key: _read_tensor(graph, infos[key]) for key in sorted(infos)})

    return {
        key: Signature(
            inputs=tensors(stored.inputs),
            outputs=tensors(stored.outputs),
            method_name=stored.method_name,
        )
        for key, stored in sorted(meta_graph.signature_def.items())
        if not key.startswith(INTERNAL_PREFIX)
    }


def _read_tensor(graph: Graph, info: Proto) -> SignatureTensor:
    return SignatureTensor(
        kind=_KIND_OF_ENCODING.get(info.WhichOneof("encoding"), "dense"),
        values=tuple(graph._resolve_input(name)[0] for name in tensor_names(info)),
        dtype=DType(info.dtype % REF_OFFSET),
        shape=read_shape(info.tensor_shape) if info.HasField("tensor_shape") else Shape(),
    )


class ServedTensor(NamedTuple):
    """An input or output of a signature."""

    names: tuple[str, ...]  # Of the tensor, or of the components of a composite one.
    dtype: DType
    shape: Shape
    kind: str = "dense"


@dataclass(frozen=True)
class ServedSignature:
    """A signature as requests see it. It holds no nodes, so later edits do not show in it."""

    inputs: Mapping[str, ServedTensor]
    outputs: Mapping[str, ServedTensor]
    optional: frozenset[str] = frozenset()  # The inputs that have a default.


def served_signatures(model: Module) -> dict[str, ServedSignature]:
    """The model's signatures as they are now, by key."""
    if (meta := model._meta_graph) is None:
        return {}
    return {
        key: ServedSignature(
            _served(signature.inputs),
            _served(signature.outputs),
            frozenset(meta.signature_def[key].defaults),
        )
        for key, signature in read_signatures(model).items()
    }


def _served(tensors: Mapping[str, SignatureTensor]) -> dict[str, ServedTensor]:
    return {
        key: ServedTensor(tuple(value.name for value in t.values), t.dtype, t.shape, t.kind)
        for key, t in tensors.items()
    }
