"""What a model offers and will run, and how it gets to the worker. Nothing here runs it."""
