"""Numbers and names as text."""

import re
import textwrap

PAGE_WIDTH = 100


def shortened(text: str, width: int) -> str:
    """`text` without its middle, if it is too long. Both ends of a name tend to matter."""
    if len(text) <= width:
        return text
    head = (width - 3) // 3
    return f"{text[:head]}...{text[head + 3 - width :]}"


def filled(text: str, width: int, first: str = "", rest: str = "") -> str:
    """Breaks lines only at spaces, so that names can be copied. The indents are kept as given."""
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(lines)


def folded(line: str, width: int) -> str:
    """A row that is too long, continued under the last of its columns that leaves room."""
    if len(line) <= width:
        return line
    column = max((gap.end() for gap in re.finditer(r"  (?=\S)", line[: width * 2 // 3])), default=0)
    is_table = bool(line[:column].strip())
    return filled(line[column:], width, line[:column], " " * (column if is_table else column + 4))
