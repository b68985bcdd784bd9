"""`tune`: finds the fastest pipeline by measuring."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from graphrewrite import input_files, progress, urls
from graphrewrite.api._tune_choices import variations
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import (
    ModelOrPath,
    Names,
    OpLibraries,
    PathLike,
    load_options,
    open_models,
)
from graphrewrite.measure import tune as tuning
from graphrewrite.measure.tune_config import format_config
from graphrewrite.measure.tune_results import Tuning
from graphrewrite.verification.verifier import compare_models
from graphrewrite.writers import atomic
from graphrewrite.writers.extra_files import check_extra_file
from graphrewrite.writers.saving import check_destination, save

DEFAULT_SECONDS = 300.0


@input_files.protected
def tune(
    model: ModelOrPath,
    output: PathLike | None = None,
    *,
    batch_sizes: Sequence[int] | None = None,
    seconds: float = DEFAULT_SECONDS,
    allow_xla: bool = False,
    save_config: PathLike | None = None,
    overwrite: bool = False,
    signature: str | None = None,
    feeds: Feeds | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Tuning:
    """Searches `seconds` for the fastest pipeline and server settings, and writes to `output`.

    A `Model` is not changed; `run(model, result.pipeline)` applies the choice, which is verified.
    `batch_sizes` are by default those of the feeds, or 1 and 32. `save_config` names a file for
    `rewrite --config`. `allow_xla` adds the choices that compile with XLA. The other options are
    those of `bench`.
    """
    options = Options(
        feeds=feeds, timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries
    )
    [source] = open_models([model], tags, inputs, outputs, op_libraries)
    if output is not None:
        check_destination(source, output, format=None, overwrite=overwrite)
    if save_config is not None:
        check_extra_file(source, save_config, "--save_config", output=output)

    def write(fastest: Model) -> None:
        if output is not None:
            progress.report("Writing the model")
            save(fastest, output, overwrite=overwrite)

    result = tuning.tune(
        source,
        functools.partial(variations, allow_xla=allow_xla),
        options,
        signature=signature,
        batch_sizes=batch_sizes,
        seconds=seconds,
        verify=_why_not_equal,
        write=write,
    )
    if save_config is not None:
        config = format_config(result.pipeline, **load_options(source))
        atomic.write_file(save_config, config.encode())
    return dataclasses.replace(result, output=None if output is None else urls.redacted(output))


def _why_not_equal(original: Model, candidate: Model, options: Options) -> str | None:
    verification = compare_models(original, candidate, options)
    if verification:
        return None
    return next(iter(verification.differences + verification.obstacles), "nothing was compared")
