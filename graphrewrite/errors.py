"""The failures that graphrewrite expects. Any other exception is a bug."""

import difflib
from collections.abc import Iterable
from typing import Any, ClassVar

from graphrewrite import urls


class Error(Exception):
    """The root of graphrewrite's exceptions. No message holds the credentials of a URL.

    Where a pass was running, `pass_name`, `function` and `node` say how far it had come. Each is
    None if there is none; `function` also in the top graph.
    """

    kind: ClassVar[str] = "error"
    pass_name: str | None = None
    function: str | None = None
    node: str | None = None

    def __init__(self, message: object = "", *more: object) -> None:
        super().__init__(urls.redacted(message) if isinstance(message, str) else message, *more)

    def to_dict(self) -> dict[str, Any]:
        """What a command prints under `error` with `--json`."""
        place = {"pass": self.pass_name, "function": self.function, "node": self.node}
        return {"kind": self.kind, "message": str(self)} | {k: v for k, v in place.items() if v}


class UsageError(Error):
    """The request is wrong: an unknown pass, option or name, or an output that is in the way."""

    kind = "usage"


class ModelError(Error):
    """A model cannot be read, or cannot be written as it is."""

    kind = "model"


class EditError(Error):
    """The graph view refused an edit that would break the model. Nothing was changed."""

    kind = "edit"


class Declined(EditError):
    """A rewrite does not suit a candidate. The message is the reason, for the report.

    `Context.require` raises it. Catch it only to try something else with the same candidate.
    """


class PassError(Error):
    """A pass failed, and may have left its model half rewritten."""

    kind = "pass"


class PassBug(PassError):
    """One of graphrewrite's own passes failed in a way that nothing foresaw."""

    kind = "bug"


class ModelWarning(UserWarning):
    """A model is written with a fault or a loss, or is read from among several versions."""


def suggestion(name: str, known: Iterable[str], *, most: int = 3) -> str:
    """A sentence with the known names nearest to `name`, to append to a message; may be empty."""
    nearest = difflib.get_close_matches(name, sorted(known), n=most)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
