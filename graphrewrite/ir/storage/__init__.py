"""A model's weights and side files."""
