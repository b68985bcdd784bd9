"""Passes that run another tool's rewrites, or follow its recipes."""
