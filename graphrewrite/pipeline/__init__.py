"""Passes, rules and the runner. Nothing here knows any particular pass."""
