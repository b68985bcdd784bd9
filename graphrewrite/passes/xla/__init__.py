"""Passes about XLA compilation."""
