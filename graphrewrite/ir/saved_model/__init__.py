"""Edits to the signatures, the saver and the object graph."""
