# Generated from protos/warmup.proto by tools/generate_protos.py. Do not edit.
# mypy: ignore-errors
from typing import Any

from google.protobuf import descriptor_pool, message_factory

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(b'\n\x19graphrewrite/warmup.proto\x12\x13graphrewrite.warmup"\xc1\x02\n\rPredictionLog\x12E\n\x0cclassify_log\x18\x02 \x01(\x0b2 .graphrewrite.warmup.ExamplesLogH\x00R\x0bclassifyLog\x12C\n\x0bregress_log\x18\x03 \x01(\x0b2 .graphrewrite.warmup.ExamplesLogH\x00R\nregressLog\x12X\n\x13multi_inference_log\x18\x04 \x01(\x0b2&.graphrewrite.warmup.MultiInferenceLogH\x00R\x11multiInferenceLog\x12B\n\x0bpredict_log\x18\x06 \x01(\x0b2\x1f.graphrewrite.warmup.PredictLogH\x00R\npredictLogB\x06\n\x04kind"F\n\tModelSpec\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name\x12%\n\x0esignature_name\x18\x03 \x01(\tR\rsignatureName"K\n\nPredictLog\x12=\n\x07request\x18\x01 \x01(\x0b2#.graphrewrite.warmup.PredictRequestR\x07request"\xf8\x01\n\x0ePredictRequest\x12=\n\nmodel_spec\x18\x01 \x01(\x0b2\x1e.graphrewrite.warmup.ModelSpecR\tmodelSpec\x12G\n\x06inputs\x18\x02 \x03(\x0b2/.graphrewrite.warmup.PredictRequest.InputsEntryR\x06inputs\x12#\n\routput_filter\x18\x03 \x03(\tR\x0coutputFilter\x1a9\n\x0bInputsEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03key\x12\x14\n\x05value\x18\x02 \x01(\x0cR\x05value:\x028\x01"M\n\x0bExamplesLog\x12>\n\x07request\x18\x01 \x01(\x0b2$.graphrewrite.warmup.ExamplesRequestR\x07request"P\n\x0fExamplesRequest\x12=\n\nmodel_spec\x18\x01 \x01(\x0b2\x1e.graphrewrite.warmup.ModelSpecR\tmodelSpec"Y\n\x11MultiInferenceLog\x12D\n\x07request\x18\x01 \x01(\x0b2*.graphrewrite.warmup.MultiInferenceRequestR\x07request"Q\n\x15MultiInferenceRequest\x128\n\x05tasks\x18\x01 \x03(\x0b2".graphrewrite.warmup.InferenceTaskR\x05tasks"o\n\rInferenceTask\x12=\n\nmodel_spec\x18\x01 \x01(\x0b2\x1e.graphrewrite.warmup.ModelSpecR\tmodelSpec\x12\x1f\n\x0bmethod_name\x18\x02 \x01(\tR\nmethodNameb\x06proto3')
PredictionLog: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['PredictionLog'])
ModelSpec: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['ModelSpec'])
PredictLog: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['PredictLog'])
PredictRequest: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['PredictRequest'])
ExamplesLog: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['ExamplesLog'])
ExamplesRequest: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['ExamplesRequest'])
MultiInferenceLog: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['MultiInferenceLog'])
MultiInferenceRequest: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['MultiInferenceRequest'])
InferenceTask: Any = message_factory.GetMessageClass(DESCRIPTOR.message_types_by_name['InferenceTask'])
