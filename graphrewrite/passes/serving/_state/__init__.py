"""The parts of `expose_state`."""
