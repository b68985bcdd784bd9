# Generated from protos/pipeline.proto by tools/generate_protos.py. Do not edit.
# mypy: ignore-errors
from typing import Any

from google.protobuf import descriptor_pool, message_factory

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(b'\n\x1bgraphrewrite/pipeline.proto\x12\x0cgraphrewrite"\x95\x01\n\x0ePipelineConfig\x12%\n\x0eformat_version\x18\x01 \x01(\rR\rformatVersion\x12\x16\n\x06passes\x18\x02 \x03(\tR\x06passes\x12\x12\n\x04tags\x18\x03 \x03(\tR\x04tags\x12\x16\n\x06inputs\x18\x04 \x03(\tR\x06inputs\x12\x18\n\x07outputs\x18\x05 \x03(\tR\x07outputsb\x06proto3')
PipelineConfig: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['PipelineConfig'])
