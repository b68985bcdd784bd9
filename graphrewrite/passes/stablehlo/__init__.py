"""Passes for the StableHLO programs that JAX exports."""
