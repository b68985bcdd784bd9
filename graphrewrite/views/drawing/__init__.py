"""Drawings: a model becomes a sketch, which is collapsed until it can be read, and then DOT."""
