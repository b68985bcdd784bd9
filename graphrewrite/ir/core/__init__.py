"""Values, nodes, graphs, functions and calls, with their checked edits."""
