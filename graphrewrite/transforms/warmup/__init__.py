"""Keeps the warm-up requests of a model working."""
