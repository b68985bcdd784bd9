"""The suites of `tools/benchmark.py`, with the models and processes that they use."""
