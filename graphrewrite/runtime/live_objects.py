"""Turns TensorFlow's Python objects into a SavedModel, and a SavedModel into a function."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphrewrite.errors import Error, ModelError, UsageError
from graphrewrite.runtime import tf_import

_KERAS_PACKAGES = ("keras", "tf_keras")
_DEFAULT_SIGNATURE = "serving_default"
_ASK_FOR_SPECS = "Give input_signature=[tf.TensorSpec(...), ...]."


def export(obj: Any, input_signature: Sequence[Any] | None, path: str) -> None:
    """Writes a Keras model, a module or a function as a SavedModel for inference."""
    tf = tf_import.tensorflow()
    try:
        if keras := _keras_package_of(obj):
            _export_keras(keras, obj, input_signature, path)
        elif _is_tf_function(obj) or isinstance(obj, tf.types.experimental.ConcreteFunction):
            function = _trace(obj, input_signature, "The function")
            tf.saved_model.save(_owner_of_captures(function), path, function)
        elif isinstance(obj, tf.__internal__.tracking.AutoTrackable):
            tf.saved_model.save(obj, path, _signatures_of(obj, input_signature))
        else:
            raise UsageError(
                f"Expected a Keras model, a tf.Module or a tf.function, not a {type(obj).__name__}."
            )
    except Error:
        raise
    except Exception as error:  # Tracing runs the user's code.
        raise ModelError(
            f"The object cannot be exported: {type(error).__name__}: {error}"
        ) from error


def _keras_package_of(obj: Any) -> Any:
    """Keras 2 and Keras 3 can be installed side by side, and each exports only its own layers."""
    for cls in type(obj).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in _KERAS_PACKAGES and cls.__name__ == "Layer":
            return importlib.import_module(package)
    return None


def _export_keras(keras: Any, model: Any, input_signature: Sequence[Any] | None, path: str) -> None:
    if not model.built:
        raise UsageError("The Keras model has no weights yet. Call it or build it first.")
    with contextlib.redirect_stdout(io.StringIO()):  # Keras describes each export there.
        if input_signature is not None:
            archive = keras.export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serve", model.__call__, list(input_signature))
            archive.write_out(path)
        elif hasattr(model, "export"):
            model.export(path)
        else:
            raise UsageError(f"A Keras layer does not know its inputs. {_ASK_FOR_SPECS}")


def _signatures_of(module: Any, input_signature: Sequence[Any] | None) -> Mapping[str, Any]:
    """Each function with an input signature, by name. `__call__` or the only one is the default."""
    tf = tf_import.tensorflow()
    if input_signature is None and getattr(module, "signatures", None):  # It was loaded.
        return dict(module.signatures)
    members = {name: inspect.getattr_static(module, name) for name in dir(module)}
    functions = {name: getattr(module, name) for name in members if _is_tf_function(members[name])}
    if callable(module) and "__call__" not in functions and input_signature is not None:
        functions["__call__"] = tf.function(module.__call__)
    if input_signature is None:
        functions = {name: f for name, f in functions.items() if f.input_signature is not None}
    default = (
        "__call__" if "__call__" in functions or len(functions) != 1 else next(iter(functions))
    )

    if not functions and input_signature is None:
        raise UsageError(f"The module has no tf.function with an input signature. {_ASK_FOR_SPECS}")
    if input_signature is not None and default not in functions:
        raise UsageError(
            "It is not clear what input_signature is for, since the module has no __call__ and not "
            "exactly one tf.function. Pass the function itself."
        )
    signatures = {
        name: _trace(function, None, name)
        for name, function in functions.items()
        if name != default and function.input_signature is not None
    }
    if default in functions:
        signatures[_DEFAULT_SIGNATURE] = _trace(functions[default], input_signature, default)
    return signatures


def _is_tf_function(obj: Any) -> bool:
    return isinstance(obj, tf_import.tensorflow().types.experimental.GenericFunction)


def _trace(function: Any, input_signature: Sequence[Any] | None, name: str) -> Any:
    if not _is_tf_function(function):
        if input_signature is not None:
            raise UsageError("A concrete function has its input signature already.")
        return function
    if input_signature is None and function.input_signature is None:
        raise UsageError(f"{name} has no input signature. {_ASK_FOR_SPECS}")
    return function.get_concrete_function(*input_signature or ())


def _owner_of_captures(function: Any) -> Any:
    """A SavedModel must reach every variable and table that its functions use."""
    owner = tf_import.tensorflow().Module()
    # A table's handle points back to it only by this attribute, which TensorFlow's saver reads too.
    parents = (getattr(tensor, "_parent_trackable", None) for tensor in function.captured_inputs)
    owner.captures = [*function.variables, *(parent() for parent in parents if parent)]
    return owner


def load_signature(path: str, tags: Sequence[str], key: str) -> Callable[..., Mapping[str, Any]]:
    """A signature of a SavedModel, which converts its arguments to the types that it takes."""
    tf = tf_import.tensorflow()
    try:
        root = tf.saved_model.load(path, tags=list(tags))
        specs = root.signatures[key].structured_input_signature[1]
    except Exception as error:  # The loader raises nearly every type.
        raise ModelError(f"tf.saved_model.load fails: {type(error).__name__}: {error}") from error

    def call(**arguments: Any) -> Mapping[str, Any]:
        for name, value in arguments.items():
            if not tf.is_tensor(value):
                arguments[name] = tf.convert_to_tensor(value, specs[name].dtype)
        return root.signatures[key](**arguments)  # Through the root, which owns the variables.

    return call


def components(value: Any) -> list[Any]:
    """The dense tensors that make up a sparse or ragged one."""
    return tf_import.tensorflow().nest.flatten(value, expand_composites=True)
