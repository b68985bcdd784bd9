"""A model's interface, the nodes that it runs, and its files. Nothing is run here."""
