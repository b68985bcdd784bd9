"""Passes that fit a model to other runtimes and to converters."""
