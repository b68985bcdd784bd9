"""Passes that join concurrent requests into batches inside the model, or stop doing so."""
