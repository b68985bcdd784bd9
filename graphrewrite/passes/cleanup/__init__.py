"""Passes that take out what a model does not need."""
