"""Raw messages into and out of the graph view."""
