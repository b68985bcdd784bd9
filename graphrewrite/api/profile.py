"""`profile`: where the time of one call goes."""

from __future__ import annotations

import json

from graphrewrite import input_files
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.loaders.loading import (
    ModelOrPath,
    Names,
    OpLibraries,
    PathLike,
    open_models,
)
from graphrewrite.measure import profile as profiling
from graphrewrite.measure.profile_results import Profile
from graphrewrite.passes.presets.serve import Serve
from graphrewrite.writers import atomic
from graphrewrite.writers.extra_files import check_extra_file


@input_files.protected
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
    """Finds where the time of one call goes: by op type, by name scope, between kernels, to waste.

    `trace` names a file for the call's timeline, which Perfetto opens. The other options are
    `bench`'s.
    """
    options = Options(
        feeds=feeds, timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries
    )
    [model] = open_models([model], tags, inputs, outputs, op_libraries)
    if trace is not None:
        check_extra_file(model, trace, "--trace")
    result = profiling.profile(
        model, options, serve=Serve(device="CPU"), signature=signature, batch_size=batch_size
    )
    if trace is not None:
        atomic.write_file(trace, json.dumps(result.to_trace()).encode())
    return result
