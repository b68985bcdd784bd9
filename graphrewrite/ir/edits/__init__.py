"""Edits that need the graph view's private state."""
