"""Rewrite TensorFlow GraphDefs and SavedModels without the code that made them."""
