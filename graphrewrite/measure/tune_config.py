"""Writes the tuner's choice as a pipeline configuration."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import text_format

from graphrewrite.pipeline.config import CONVERSION_VERSION
from graphrewrite.pipeline.pipeline_pb2 import PipelineConfig


def format_config(
    pipeline: str,
    *,
    tags: Sequence[str] | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    conversion: Mapping[str, Any] | None = None,
) -> str:
    config = PipelineConfig(
        format_version=CONVERSION_VERSION if conversion else None,
        passes=[pipeline],
        tags=tags,
        inputs=inputs,
        outputs=outputs,
        conversion=conversion,
    )
    # Between double quotes, a single one needs no backslash and reads better without.
    return text_format.MessageToString(config, as_utf8=True).replace("\\'", "'")
