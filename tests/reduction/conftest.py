from tests.support.verifying import worker  # noqa: F401
