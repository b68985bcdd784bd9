"""Runs two models on the same inputs, and compares what they compute.

`verifier` has `execution` stage the models and plan the calls. `runs` makes the calls, `verdicts`
compares the values, and `compare_runs` weighs the loaders against each other and words the result.
`bisect_passes` does all that around a pipeline.
"""
