"""What would stop a model on a device or in a converter."""
