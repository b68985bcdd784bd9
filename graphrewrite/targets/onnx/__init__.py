"""What an ONNX file gets beyond the translation of each op."""
