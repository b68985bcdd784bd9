"""Runs two models on the same inputs, and compares what they compute."""
