"""The objects and functions that `tf.saved_model.load` runs in place of the top graph."""
