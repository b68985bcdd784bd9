"""`tune`: finds the fastest pipeline, or converted file, by measuring."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from graphrewrite import input_files, progress, urls
from graphrewrite.api._tune_choices import lowerings, variations
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.staging.converted_files import is_converted_file
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import (
    ModelOrPath,
    Names,
    OpLibraries,
    PathLike,
    load_options,
    open_models,
    split_names,
)
from graphrewrite.measure import tune as tuning
from graphrewrite.measure.tune_config import format_config
from graphrewrite.measure.tune_pipelines import Choices
from graphrewrite.measure.tune_results import Tuning
from graphrewrite.targets.config import fields_of
from graphrewrite.targets.conversion import check_destinations
from graphrewrite.targets.registry import converter_for
from graphrewrite.targets.tuning import tune_file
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
    min_cosine: float | None = None,
    min_top1: float | None = None,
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
    An `output` that ends in `.onnx` or `.tflite` gets the fastest file for that runtime instead.
    `batch_sizes` are by default those of the feeds, or 1 and 32. `save_config` names a file for
    `rewrite --config`, or `convert --config`. `allow_xla` adds the choices that compile with XLA.

    `min_cosine` and `min_top1` add lower precisions, as far as rows of the feeds that took no part
    in the choice stay above that floor. The other options are those of `bench`.
    """
    options = Options(
        feeds=feeds,
        min_cosine=min_cosine,
        min_top1=min_top1,
        timeout=timeout,
        allow_unsafe=allow_unsafe,
        op_libraries=op_libraries,
    )
    converter = converter_for(output) if output and is_converted_file(output) else None
    if converter and allow_xla:
        raise UsageError(f"Only TensorFlow uses XLA, and this output is for {converter.title}.")
    named = ((), ()) if converter else (inputs, outputs)  # A converter cuts the model there.
    [source] = open_models([model], tags, *named, op_libraries)
    if output is not None and converter:
        check_destinations(source, output, None, overwrite=overwrite)
    elif output is not None:
        check_destination(source, output, format=None, overwrite=overwrite)
    if save_config is not None:
        check_extra_file(source, save_config, "--save_config", output=output)
    opening = load_options(source)

    def write(fastest: Model) -> None:
        if output is not None:
            progress.report("Writing the model")
            save(fastest, output, overwrite=overwrite)

    if output is not None and converter:
        cut = {"inputs": split_names(inputs), "outputs": split_names(outputs)}
        result, recipe = tune_file(
            *(converter, source.copy() if source is model else source, output, options),
            signature=signature,
            batch_sizes=batch_sizes,
            seconds=seconds,
            overwrite=overwrite,
            inputs=cut["inputs"],
            outputs=cut["outputs"],
        )
        opening |= {side: names for side, names in cut.items() if names}
        config = format_config("", **opening, conversion=fields_of(recipe, converter, signature))
    else:
        has_modules = any(node for graph in source.graphs for node in graph.find("XlaCallModule"))
        choices = Choices(
            functools.partial(variations, allow_xla=allow_xla, has_modules=has_modules),
            functools.partial(lowerings, allow_xla=allow_xla),
        )
        result = tuning.tune(
            *(source, choices, options),
            signature=signature,
            batch_sizes=batch_sizes,
            seconds=seconds,
            verify=_why_not_equal,
            write=write,
        )
        config = format_config(result.pipeline, **opening)
    if save_config is not None:
        atomic.write_file(save_config, config.encode())
    return dataclasses.replace(result, output=None if output is None else urls.redacted(output))


def _why_not_equal(original: Model, candidate: Model, options: Options) -> str | None:
    verification = compare_models(original, candidate, options)
    if verification:
        return None
    return next(iter(verification.differences + verification.obstacles), "nothing was compared")
