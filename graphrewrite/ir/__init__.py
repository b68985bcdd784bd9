"""The graph view. Its modules share their underscore names with each other and with no one else."""
