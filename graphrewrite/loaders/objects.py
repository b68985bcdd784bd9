"""Opens a model that is a Python object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphrewrite.ir.model import Model
from graphrewrite.ir.storage.remote import TemporaryFolder
from graphrewrite.loaders.loading import load_staged
from graphrewrite.runtime import live_objects


def from_object(obj: Any, input_signature: Sequence[Any] | None = None) -> Model:
    """Exports a Keras 2 or 3 model, a `tf.Module` or a `tf.function`, and opens the result.

    `input_signature` is as for `tf.function`: one `tf.TensorSpec`, or a structure of them, for each
    argument. It is needed where the object does not know its inputs. The model has the weights of
    this moment, in a temporary folder that goes when the model and its copies do.
    """
    if input_signature is not None and not isinstance(input_signature, list | tuple):
        input_signature = [input_signature]
    staging = TemporaryFolder()
    try:
        live_objects.export(obj, input_signature, str(staging.path))
    except BaseException:
        staging.remove()
        raise
    return load_staged(staging)
