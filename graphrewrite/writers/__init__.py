"""From a `Model` to files."""
