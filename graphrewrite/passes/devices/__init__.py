"""Passes about where nodes run."""
