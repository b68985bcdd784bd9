"""Writes the tuner's choice as a pipeline configuration."""

from collections.abc import Sequence

from google.protobuf import text_format

from graphrewrite.pipeline.pipeline_pb2 import PipelineConfig


def format_config(
    pipeline: str, *, tags: Sequence[str] | None, inputs: Sequence[str], outputs: Sequence[str]
) -> str:
    config = PipelineConfig(passes=[pipeline], tags=tags, inputs=inputs, outputs=outputs)
    # Between double quotes, a single one needs no backslash and reads better without.
    return text_format.MessageToString(config, as_utf8=True).replace("\\'", "'")
