"""The targets that need a file of their own, by name."""

from graphrewrite.targets.converters import Converter, OpenCv, TfLite
from graphrewrite.targets.onnx.converter import Onnx

_ALL: list[Converter] = [Onnx(), TfLite(), OpenCv()]
CONVERTERS = {each.name: each for each in _ALL}
