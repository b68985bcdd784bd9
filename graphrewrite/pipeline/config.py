"""Reads a pipeline configuration, as `protos/pipeline.proto` defines it."""

from __future__ import annotations

from pathlib import Path

from google.protobuf import text_format

from graphrewrite.errors import UsageError
from graphrewrite.loaders.text import read_text
from graphrewrite.pipeline.pipeline_pb2 import PipelineConfig
from graphrewrite.runtime.schema import Proto

CONVERSION_VERSION = FORMAT_VERSION = 2


def read_config(path: Path, *, may_convert: bool = False) -> Proto:
    config = PipelineConfig()
    try:
        text_format.Parse(read_text(path), config)
    except text_format.ParseError as error:
        raise UsageError(
            f'{path} is not a pipeline configuration, with lines like passes: "prepare". {error}'
        ) from None
    if config.format_version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {config.format_version}; upgrade graphrewrite.")
    if config.HasField("conversion") and not may_convert:
        raise UsageError(f"{path} makes a converted file. Give it to `graphrewrite convert`.")
    if not config.passes:
        raise UsageError(f'{path} names no passes. To run none, write passes: "".')
    return config
