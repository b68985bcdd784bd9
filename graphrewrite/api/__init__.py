"""The commands as functions, which take a path or a `Model`, and the flags as keywords."""
