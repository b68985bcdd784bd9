"""What needs no graph: dtypes, shapes, tensors, attributes, devices and facts about ops."""
