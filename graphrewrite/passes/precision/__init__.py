"""Passes that store or compute a model in fewer bits."""
