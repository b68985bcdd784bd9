"""`verify`: compares two models, or a model with stored answers."""

import os
from collections.abc import Sequence

from graphrewrite.errors import UsageError
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.staging.converted_files import is_converted_file
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import Names, load
from graphrewrite.runtime import tf_import
from graphrewrite.verification.results import Verification
from graphrewrite.verification.verifier import compare_models, compare_with_answers


def verify(
    a: Model | str | os.PathLike[str],
    b: Model | str | os.PathLike[str] | None = None,
    *,
    feeds: Feeds | None = None,
    expected: Feeds | None = None,
    shared: bool = False,
    locate: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: Sequence[str | os.PathLike[str]] = (),
) -> Verification:
    """Compares the interfaces of two models, and then their results on the same inputs.

    `feeds` is a dict from input names to arrays, a list of those for several calls, or the path
    of a file; whatever it leaves out is generated from `seed`. `expected` takes the place of `b`:
    the answers to `feeds`, in the same forms, by output key. `shared` compares only what both
    models have. `min_cosine` and `min_top1` judge by cosine similarity and top-1 agreement in
    place of `rtol` and `atol`. `timeout` is the limit in seconds for each load and each call.
    `allow_unsafe` lets a model touch files, Python or the network. `tags`, `inputs` and `outputs`
    are for opening paths, as in `load`.

    `b` may also be the path of an `.onnx` or `.tflite` file, which runs in its own runtime.

    If the results differ, `locate` finds the first inner tensor that does, as `first_difference`.
    """
    options = Options(
        feeds=feeds,
        rtol=rtol,
        atol=atol,
        min_cosine=min_cosine,
        min_top1=min_top1,
        seed=seed,
        timeout=timeout,
        allow_unsafe=allow_unsafe,
        op_libraries=op_libraries,
        locate=locate,
    )
    if (b is None) == (expected is None):
        raise UsageError("Give either a second model or expected answers to compare A with.")
    if expected is not None and locate:
        raise UsageError("Locating a difference needs a second model, not expected answers.")
    if expected is not None and (feeds is None or shared):
        reason = "have no use for `shared`" if shared else "need the feeds that they answer"
        raise UsageError(f"Expected answers {reason}.")
    for model in (a,) if b is None else (a, b):
        if not isinstance(model, Model | str | os.PathLike):
            given = type(model).__name__
            raise UsageError(f"Expected a Model or a path, not a {given}. Use from_proto first.")
    for library in op_libraries:
        tf_import.load_op_library(os.fspath(library))
    if not isinstance(a, Model):
        a = load(a, tags=tags, inputs=inputs, outputs=outputs)
    elif tags is not None or inputs or outputs:
        raise UsageError("tags, inputs and outputs are for a path; a Model has its own.")
    if b is None:
        assert feeds is not None and expected is not None
        return compare_with_answers(a, feeds, expected, options)
    if not isinstance(b, Model) and is_converted_file(b):
        from graphrewrite.targets.verify_file import verify_file  # It imports every pass.

        return verify_file(a, os.fspath(b), options, shared=shared)
    b = b if isinstance(b, Model) else _load_like(a, b)
    return compare_models(a, b, options, may_change_interface=shared, follow_renames=not shared)


def _load_like(a: Model, path: str | os.PathLike[str]) -> Model:
    """B is opened without A's tensor names, since a missing one is a difference, not misuse."""
    try:
        return load(path)
    except UsageError:  # It has several MetaGraphs.
        return load(path, tags=a.tags)
