"""The parts of `unparse_examples` and `parse_examples`."""
