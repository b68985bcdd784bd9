"""The transforms of the Graph Transform Tool, and its recipes."""
