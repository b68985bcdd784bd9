"""Keeps text from a model from steering a terminal."""


def printable(text: str) -> str:
    """`text` with line breaks, terminal escapes and the like spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
