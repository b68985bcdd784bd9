"""The edits that change several nodes of one graph in one step."""
