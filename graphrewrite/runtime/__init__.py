"""The only code that touches the `tensorflow` package."""
