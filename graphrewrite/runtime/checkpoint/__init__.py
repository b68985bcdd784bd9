"""Reads and writes checkpoints without TensorFlow."""
