"""Passes that spell out the ops of features, signals and detectors for converters."""
