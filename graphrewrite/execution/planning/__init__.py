"""Finds the calls that are worth comparing, by trying inputs on A."""
