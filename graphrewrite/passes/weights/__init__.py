"""Passes on variables and where weights are kept."""
