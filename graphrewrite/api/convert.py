"""`convert`: a model as an ONNX, TFLite or OpenCV file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal, get_args

from graphrewrite import input_files
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models, split_names
from graphrewrite.passes.registry import Pipeline, resolve_pipeline
from graphrewrite.pipeline.config import read_config
from graphrewrite.targets.config import recipe_in
from graphrewrite.targets.conversion import Conversion, check_destinations, convert_model
from graphrewrite.targets.quantization import PLAIN, Precision
from graphrewrite.targets.registry import converter_for


@input_files.protected
def convert(
    model: ModelOrPath,
    output: str | os.PathLike[str],
    *,
    signature: str | None = None,
    passes: Pipeline = (),
    opset: int | None = None,
    quantize: Literal["int8", "float16"] | None = None,
    config: str | os.PathLike[str] | None = None,
    preprocessing: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    feeds: Feeds | None = None,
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
    op_libraries: OpLibraries = (),
) -> Conversion:
    """Converts one signature to `.onnx`, `.tflite`, or `.pb` for OpenCV, as `output` is named.

    `inputs` and `outputs` cut the model, as `extract` does. Then `passes` run, and what they leave
    is the reference. The result is run in the target's own runtime, and written only if it agrees;
    otherwise the returned object is false. A model that the converter refuses raises `ModelError`.

    `opset` is that of an ONNX file; by default the lowest from 17 on that has the model's ops.
    `preprocessing` is a folder for the front of the model that the target has no ops for, as a
    SavedModel.

    `quantize` lowers the file's precision, and `feeds` then calibrate it. With `min_cosine` or
    `min_top1`, the fewest layers stay in float that meet this floor on rows that took no part in
    the choice. `config` is a file from `tune`'s `save_config`. The other options are those of
    `verify`, and a `Model` that is passed stays as it is.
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
    )
    converter, recipe, steps = converter_for(output, opset), PLAIN, resolve_pipeline(passes)
    if quantize not in (None, *get_args(Precision)):
        raise UsageError(f"quantize is 'int8' or 'float16', not {quantize!r}.")
    if config is not None:
        if steps or quantize:
            raise UsageError("A configuration takes the place of --passes and --quantize.")
        input_files.add(config)
        stored = read_config(Path(config), may_convert=True)
        steps, recipe = resolve_pipeline(stored.passes), recipe_in(stored.conversion, converter)
        signature = signature or stored.conversion.signature or None
        tags = (list(stored.tags) or None) if tags is None else tags
        inputs, outputs = inputs or list(stored.inputs), outputs or list(stored.outputs)
    if quantize or recipe.method:
        converter.require_quantizer()
    (source,) = open_models([model], tags, (), (), op_libraries)
    check_destinations(source, output, preprocessing, overwrite=overwrite)
    return convert_model(
        converter,
        source.copy() if source is model else source,
        output,
        options,
        signature=signature,
        steps=steps,
        inputs=split_names(inputs),
        outputs=split_names(outputs),
        overwrite=overwrite,
        preprocessing=preprocessing,
        precision=quantize,
        recipe=recipe,
    )
