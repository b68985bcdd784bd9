"""Gives inputs other shapes, together with all that an exporter derived from the old ones."""
