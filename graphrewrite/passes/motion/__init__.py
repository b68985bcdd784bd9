"""Passes that move slices, tiles and masks across row-wise ops, so that fewer rows are computed."""
