"""The numbered folders in which TF Serving looks for the versions of a model."""

from __future__ import annotations

from collections.abc import Iterable


def versions_among(names: Iterable[str]) -> list[str]:
    """The names that are numbers, the highest last."""
    numbered = {name for name in names if name.isascii() and name.isdigit()}
    return sorted(numbered, key=lambda name: (int(name), name))


def version_after(names: Iterable[str]) -> str:
    """The next name, with leading zeros if the highest has them."""
    highest = ["0", *versions_among(names)][-1]
    return str(int(highest) + 1).zfill(len(highest))
