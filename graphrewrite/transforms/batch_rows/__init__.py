"""Proves that a graph with a free batch size computes each row on its own."""
