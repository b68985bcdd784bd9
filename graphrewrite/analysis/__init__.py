"""Read-only questions about a model."""
