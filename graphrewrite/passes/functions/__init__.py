"""Passes on calls and the function library."""
