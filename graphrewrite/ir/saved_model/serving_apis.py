"""What the Predict, Classify and Regress calls of TensorFlow Serving need of a signature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias

from graphrewrite.ir.metadata.signatures import ServedSignature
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


def offers(signature: ServedSignature, api: ExampleApi) -> bool:
    """Whether the keys suit `api`. By default the server ignores the method name."""
    if (
        signature.inputs.keys() != {"inputs"}
        or signature.inputs["inputs"].dtype is not DType.STRING
    ):
        return False
    if api == "Regress":
        return signature.outputs.keys() == {"outputs"}
    return len(signature.outputs) <= 2 and not signature.outputs.keys().isdisjoint(
        {"classes", "scores"}
    )


def why_not_predict(
    signature: ServedSignature, inputs: Mapping[str, Tensor], outputs: list[str]
) -> str | None:
    """Why a Predict call that feeds `inputs` and asks for `outputs` fails, if it does."""
    if missing := signature.inputs.keys() - signature.optional - inputs.keys():
        return f"it does not feed the input '{min(missing)}'"
    for key, given in inputs.items():
        if (wanted := signature.inputs.get(key)) is None:
            return f"there is no input '{key}'"
        shape = Shape(given.shape)
        if given.dtype is not wanted.dtype or not are_compatible(shape, wanted.shape):
            return f"'{key}' takes {wanted.dtype}{wanted.shape}, not {given.dtype}{shape}"
    if unknown := set(outputs) - signature.outputs.keys():
        return f"there is no output '{min(unknown)}'"
    for key in outputs or signature.outputs:
        if list(outputs).count(key) > 1:
            return f"it asks for the output '{key}' twice"
        if signature.outputs[key].kind != "dense":
            return f"Predict cannot return the output '{key}', which is no dense tensor"
    return None
