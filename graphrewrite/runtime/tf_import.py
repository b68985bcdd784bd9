"""Imports TensorFlow, late and once."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from graphrewrite.errors import UsageError

_quiet = False
_is_withheld = False


class Withheld(BaseException):
    """TensorFlow was asked for inside `withheld`. Like an interrupt, it passes every handler."""


def tensorflow() -> Any:
    """The `tensorflow` module. The first call takes seconds, so make it only to compute."""
    check_not_withheld()
    try:
        with _muted_stderr() if _quiet and not is_imported() else contextlib.nullcontext():
            import tensorflow as tf
    except Exception as error:  # A damaged installation fails in many ways.
        raise UsageError(explain_failed_import(error)) from error
    if _quiet:
        tf.get_logger().setLevel("ERROR")
    return tf


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """For work that is only worth doing if it can do without TensorFlow."""
    global _is_withheld
    was_withheld, _is_withheld = _is_withheld, True
    try:
        yield
    finally:
        _is_withheld = was_withheld


def check_not_withheld() -> None:
    """Call it before starting a process that imports TensorFlow, or work that will need it."""
    if _is_withheld:
        raise Withheld


def is_imported() -> bool:
    return "tensorflow" in sys.modules


def silence() -> None:
    """Turns TensorFlow's logs off for this process, unless TF_CPP_MIN_LOG_LEVEL asks for them."""
    global _quiet
    _quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"


def load_op_library(path: str) -> None:
    """Registers the custom ops of a shared library."""
    tf = tensorflow()
    try:
        tf.load_op_library(os.path.abspath(path))
    except (tf.errors.OpError, OSError) as error:
        raise UsageError(f"Cannot load the op library {path}: {error}") from error


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    # Static initializers write to the descriptor before any log level is read.
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


_SUPPORTED = ">=2.15,<2.23"


def explain_failed_import(error: Exception) -> str:
    from importlib import metadata  # Slow, and every command imports this module.

    if importlib.util.find_spec("tensorflow") is None:
        return (
            f"TensorFlow is not installed. Run `pip install 'tensorflow{_SUPPORTED}'`, "
            "or install another build of it, such as tensorflow-cpu."
        )
    cause = f"TensorFlow cannot be imported: {type(error).__name__}: {error}"
    builds = sorted(set(metadata.packages_distributions().get("tensorflow", ())))
    if len(builds) < 2:
        return cause
    listed = " and ".join(f"{name} {metadata.version(name)}" for name in builds)
    return (
        f"{cause}\n{listed} are installed over each other, and their files are mixed. "
        f"Run `pip uninstall {' '.join(builds)}`, and then install one of them."
    )
