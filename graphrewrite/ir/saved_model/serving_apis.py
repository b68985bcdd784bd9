"""What the Predict, Classify and Regress calls of TensorFlow Serving need of a signature."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.metadata.signatures import SignatureTensor, read_signatures
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, are_compatible
from graphrewrite.ir.types.tensors import Tensor

ExampleApi: TypeAlias = Literal["Classify", "Regress"]
"""The calls that take tf.Examples, and look for fixed keys."""

EXAMPLE_APIS: dict[str, ExampleApi] = {
    "tensorflow/serving/classify": "Classify",
    "tensorflow/serving/regress": "Regress",
}
"""By the name of their method."""


class ServedTensor(NamedTuple):
    """An input or output of a signature."""

    names: tuple[str, ...]  # Of the tensor, or of the components of a composite one.
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class ServedSignature:
    """A signature as requests see it. It holds no nodes, so later edits do not show in it."""

    inputs: Mapping[str, ServedTensor]
    outputs: Mapping[str, ServedTensor]
    optional: frozenset[str]  # The inputs that have a default.

    def offers(self, api: ExampleApi) -> bool:
        """Whether the keys suit `api`. By default the server ignores the method name."""
        if self.inputs.keys() != {"inputs"} or self.inputs["inputs"].dtype is not DType.STRING:
            return False
        if api == "Regress":
            return self.outputs.keys() == {"outputs"}
        return len(self.outputs) <= 2 and not self.outputs.keys().isdisjoint({"classes", "scores"})

    def why_not_predict(self, inputs: Mapping[str, Tensor], outputs: list[str]) -> str | None:
        """Why a Predict call that feeds `inputs` and asks for `outputs` fails, if it does."""
        if missing := self.inputs.keys() - self.optional - inputs.keys():
            return f"it does not feed the input '{min(missing)}'"
        for key, given in inputs.items():
            if (wanted := self.inputs.get(key)) is None:
                return f"there is no input '{key}'"
            shape = Shape(given.shape)
            if given.dtype is not wanted.dtype or not are_compatible(shape, wanted.shape):
                return f"'{key}' takes {wanted.dtype}{wanted.shape}, not {given.dtype}{shape}"
        if unknown := set(outputs) - self.outputs.keys():
            return f"there is no output '{min(unknown)}'"
        return None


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
        key: ServedTensor(tuple(value.name for value in t.values), t.dtype, t.shape)
        for key, t in tensors.items()
    }
