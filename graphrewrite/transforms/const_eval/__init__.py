"""Computes constant subgraphs with TensorFlow's kernels."""
