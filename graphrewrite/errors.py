"""The failures that graphrewrite expects. Any other exception is a bug."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The root of graphrewrite's exceptions."""


class UsageError(Error):
    """The request is wrong: an unknown pass, option or name, or an output that is in the way."""


class ModelError(Error):
    """A model cannot be read, or cannot be written as it is."""


class EditError(Error):
    """The graph view refused an edit that would break the model. Nothing was changed."""


class PassError(Error):
    """A pass failed, and may have left its model half rewritten."""


class PassBug(PassError):
    """One of graphrewrite's own passes failed in a way that nothing foresaw."""


class ModelWarning(UserWarning):
    """A model is written, but has a fault or lacks something that its input had."""


def suggestion(name: str, known: Iterable[str], *, most: int = 3) -> str:
    """A sentence with the known names nearest to `name`, to append to a message; may be empty."""
    nearest = difflib.get_close_matches(name, sorted(known), n=most)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
