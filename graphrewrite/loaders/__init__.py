"""From files and messages to a `Model`."""
