"""Values for a model's inputs: the user's, or drawn from what its ops accept."""
