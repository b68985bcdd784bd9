"""What stops a model in a stock TensorFlow Serving, beyond what stops its loader."""
