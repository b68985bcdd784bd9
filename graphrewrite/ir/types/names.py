"""The grammar of node and tensor names."""

from __future__ import annotations

import re

from graphrewrite.errors import EditError

NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*(>[A-Za-z0-9.][A-Za-z0-9_./-]*)*")


def legal_name(text: str) -> str:
    """A node name as near to `text` as the grammar allows."""
    if NODE_NAME.fullmatch(text):
        return text
    return re.sub(r"[^A-Za-z0-9_./-]", "_", text).lstrip("_/-") or "node"


def check_name(name: str) -> None:
    if not NODE_NAME.fullmatch(name):
        raise EditError(f"'{name}' is not a legal node name")


def split_tensor_name(name: str) -> tuple[str, int | None]:
    """A top-graph name as its node, and its output if it gives one."""
    node, colon, index = name.rpartition(":")
    if colon and index.isascii() and index.isdigit() and len(index) < 10:
        return node, int(index)
    return name, None
