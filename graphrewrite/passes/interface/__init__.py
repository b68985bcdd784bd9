"""Passes that change how a model is called: its signatures, inputs and outputs."""
