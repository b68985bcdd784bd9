"""Stops whoever edits a model at the first edit that cannot be taken back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphrewrite.ir.core.journal import Changes

if TYPE_CHECKING:
    from graphrewrite.ir.core.node import Node
    from graphrewrite.ir.model import Model


class Tripped(BaseException):
    """It comes in the middle of an edit, so the model is of no further use."""


@contextlib.contextmanager
def tripwire(model: Model) -> Iterator[None]:
    """Raises `Tripped` when anything that was there is changed. Adding is not yet a change."""
    model._journal.records.append(_Tripwire())
    try:
        yield
    finally:
        model._journal.records.pop()


class _Tripwire(Changes):
    def __init__(self) -> None:
        super().__init__()
        self.changed = _StaysEmpty()

    def __setattr__(self, name: str, value: Any) -> None:
        if value:  # One of the counts has left zero.
            raise Tripped
        super().__setattr__(name, value)


class _StaysEmpty(dict["Node", None]):
    def __setitem__(self, node: Node, value: None) -> None:
        raise Tripped
