"""`convert`: a model as an ONNX, TFLite or OpenCV file."""

from __future__ import annotations

import os
from pathlib import Path

from graphrewrite import input_files
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models, split_names
from graphrewrite.passes.registry import Pipeline, resolve_pipeline
from graphrewrite.targets.conversion import Conversion, check_destinations, convert_model
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.onnx.converter import Onnx
from graphrewrite.targets.registry import CONVERTERS


@input_files.protected
def convert(
    model: ModelOrPath,
    output: str | os.PathLike[str],
    *,
    signature: str | None = None,
    passes: Pipeline = (),
    opset: int | None = None,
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
    SavedModel. The other options are those of `verify`, and a `Model` that is passed stays as it
    is.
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
    converter = _converter_for(output)
    if isinstance(converter, Onnx):
        converter = Onnx(opset=opset, data_name=f"{Path(output).name}.data")
    elif opset is not None:
        raise UsageError(f"Only an ONNX file has an opset, and this one is for {converter.title}.")
    converter.check_installed(to_run=True)
    steps = resolve_pipeline(passes)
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
    )


def _converter_for(output: str | os.PathLike[str]) -> Converter:
    for converter in CONVERTERS.values():
        if Path(output).suffix.lower() == converter.suffix:
            return converter
    raise UsageError(
        f"The name of the output chooses the target, and {output} names none. End it in .onnx, "
        ".tflite, or .pb for OpenCV."
    )
