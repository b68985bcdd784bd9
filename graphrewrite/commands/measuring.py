"""`bench`, `profile` and `tune`."""

from __future__ import annotations

import json

from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, PathLike, open_models
from graphrewrite.measure import bench as benching
from graphrewrite.measure import profile as profiling
from graphrewrite.measure.bench_results import Benchmark
from graphrewrite.measure.profile_results import Profile
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_outside_input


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
    generated call, with `batch_size` rows. The other options are those of `verify`.
    """
    options = Options(
        feeds=feeds, timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries
    )
    first, *others = open_models([a] if b is None else [a, b], tags, inputs, outputs, op_libraries)
    second = others[0] if others else None
    return benching.bench(
        first, second, options, signature=signature, batch_size=batch_size, rounds=rounds
    )


def profile(
    model: ModelOrPath,
    *,
    signature: str | None = None,
    batch_size: int | None = None,
    trace: PathLike | None = None,
    feeds: Feeds | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Profile:
    """Finds where the time of one call goes: by op type, by name scope, and between kernels.

    `trace` names a file for the call's timeline, which Perfetto opens. The other options are
    `bench`'s.
    """
    options = Options(
        feeds=feeds, timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries
    )
    [model] = open_models([model], tags, inputs, outputs, op_libraries)
    if trace is not None:
        check_outside_input(model, trace)
        atomic.check_writable(trace)
    result = profiling.profile(model, options, signature=signature, batch_size=batch_size)
    if trace is not None:
        atomic.write_file(trace, json.dumps(result.to_trace()).encode())
    return result
