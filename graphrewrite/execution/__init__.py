"""Readies a model to run: stages it, generates inputs and plans calls."""
