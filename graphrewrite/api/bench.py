"""`bench`: the load time, latency and memory of a model."""

from __future__ import annotations

import os

from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.staging.converted_files import is_converted_file
from graphrewrite.loaders.loading import (
    ModelOrPath,
    Names,
    OpLibraries,
    open_models,
)
from graphrewrite.measure import bench as benching
from graphrewrite.measure.bench_results import Benchmark


def bench(
    a: ModelOrPath,
    b: ModelOrPath | None = None,
    *,
    signature: str | None = None,
    batch_size: int | None = None,
    feeds: Feeds | None = None,
    rounds: int = benching.DEFAULT_ROUNDS,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Benchmark:
    """Measures the load time, latency and memory of one model, or of two side by side.

    Each model is loaded in `rounds` fresh processes. It answers the first of `feeds`, or a
    generated call, with `batch_size` rows. `b` may also be the path of an `.onnx` or `.tflite`
    file. The other options are those of `verify`.
    """
    options = Options(
        feeds=feeds, timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries
    )
    file = os.fspath(b) if isinstance(b, str | os.PathLike) and is_converted_file(b) else None
    models = [a] if b is None or file else [a, b]
    first, *others = open_models(models, tags, inputs, outputs, op_libraries)
    second = others[0] if others else file
    return benching.bench(
        first, second, options, signature=signature, batch_size=batch_size, rounds=rounds
    )
