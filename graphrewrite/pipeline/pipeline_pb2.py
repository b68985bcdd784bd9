# Generated from protos/pipeline.proto by tools/generate_protos.py. Do not edit.
# mypy: ignore-errors
from typing import Any

from google.protobuf import descriptor_pool, message_factory

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(b'\n\x1bgraphrewrite/pipeline.proto\x12\x0cgraphrewrite"\xcf\x01\n\x0ePipelineConfig\x12%\n\x0eformat_version\x18\x01 \x01(\rR\rformatVersion\x12\x16\n\x06passes\x18\x02 \x03(\tR\x06passes\x12\x12\n\x04tags\x18\x03 \x03(\tR\x04tags\x12\x16\n\x06inputs\x18\x04 \x03(\tR\x06inputs\x12\x18\n\x07outputs\x18\x05 \x03(\tR\x07outputs\x128\n\nconversion\x18\x06 \x01(\x0b2\x18.graphrewrite.ConversionR\nconversion"\x8c\x01\n\nConversion\x12\x16\n\x06target\x18\x01 \x01(\tR\x06target\x12\x1c\n\tsignature\x18\x02 \x01(\tR\tsignature\x12\x18\n\x07without\x18\x03 \x03(\tR\x07without\x12\x1a\n\x08quantize\x18\x04 \x01(\tR\x08quantize\x12\x12\n\x04keep\x18\x05 \x03(\tR\x04keepb\x06proto3')
PipelineConfig: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['PipelineConfig'])
Conversion: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['Conversion'])
