"""Finds the first inner tensor that differs between two models."""
