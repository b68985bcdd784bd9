"""The one search that the walks over values, nodes and addresses share."""

from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import TypeVar

ItemT = TypeVar("ItemT", bound=Hashable)


def reachable(starts: Iterable[ItemT], step: Callable[[ItemT], Iterable[ItemT]]) -> KeysView[ItemT]:
    """`starts` and all that `step` leads to, nearest first."""
    found = dict.fromkeys(starts)
    pending = list(found)
    for item in pending:
        for other in step(item):
            if other not in found:
                found[other] = None
                pending.append(other)
    return found.keys()
