"""The edits that reach across functions."""
