"""Passes that replace many small kernels with few."""
