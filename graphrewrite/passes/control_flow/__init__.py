"""Passes about branches and loops."""
