"""Reads the values of inner tensors while a model runs."""
