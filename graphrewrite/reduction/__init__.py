"""Shrinks a failing model to the few nodes that still fail."""
