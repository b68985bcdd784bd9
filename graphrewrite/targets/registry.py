"""The targets that need a file of their own, by name."""

import os
from pathlib import Path

from graphrewrite.errors import UsageError
from graphrewrite.targets.converters import Converter, OpenCv, TfLite
from graphrewrite.targets.onnx.converter import Onnx

_ALL: list[Converter] = [Onnx(), TfLite(), OpenCv()]
CONVERTERS = {each.name: each for each in _ALL}


def converter_for(output: str | os.PathLike[str], opset: int | None = None) -> Converter:
    """The one that the file's name asks for, if it is installed."""
    path = Path(output)
    converter = next((each for each in _ALL if each.suffix == path.suffix.lower()), None)
    if converter is None:
        raise UsageError(
            f"The name of the output chooses the target, and {output} names none. End it in .onnx, "
            ".tflite, or .pb for OpenCV."
        )
    if isinstance(converter, Onnx):
        converter = Onnx(opset=opset, data_name=f"{path.name}.data")
    elif opset is not None:
        raise UsageError(f"Only an ONNX file has an opset, and this one is for {converter.title}.")
    converter.check_installed(to_run=True)
    return converter
