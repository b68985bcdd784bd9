"""Numbers and names as text."""

from collections import Counter
from collections.abc import Sequence

_WIDEST_COLUMN = 120


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: int) -> str:
    scaled, unit = float(size), "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if scaled < 999.5:
            break
        scaled, unit = scaled / 1000, larger
    return f"{scaled:.3g} {unit}"


def shortened(text: str, width: int) -> str:
    """`text` without its middle, if it is too long. Both ends of a name tend to matter."""
    if len(text) <= width:
        return text
    head = (width - 3) // 3
    return f"{text[:head]}...{text[head + 3 - width :]}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows as columns. The last cell of a row may be as long as it likes."""
    widths: Counter[int] = Counter()
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths[column], min(len(cell), _WIDEST_COLUMN))
    return ["  ".join(c.ljust(widths[i]) for i, c in enumerate(row)).rstrip() for row in rows]
