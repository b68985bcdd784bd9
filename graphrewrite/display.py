"""Shows a result in a terminal and in a notebook. Text from a model stays text in both."""

from __future__ import annotations

import abc
import dataclasses
import enum
import html
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphrewrite.escaping import printable

_WIDEST_COLUMN = 120
_CELL_STYLE = "vertical-align:top;padding:0.2em 0.7em;"
_NUMBER_STYLE = "white-space:pre;text-align:right"
_TEXT_STYLE = "white-space:pre-wrap;text-align:left"
_CODE_CELL_STYLE = ";font-family:monospace;overflow-wrap:anywhere"  # Names can be very long.
_CODE_STYLE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:0.3em 0"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[int] = ()  # The columns that are aligned to the right.
    code: Collection[int] = ()  # Those that a notebook sets in a fixed-width font.

    def text(self) -> str:
        rows = [list(map(printable, row)) for row in (self.header, *self.rows) if row]
        return "\n".join(columns(rows, numeric=self.numeric, gap=3))

    def html(self) -> str:
        head = f"<thead>{self._html_row('th', self.header)}</thead>" if self.header else ""
        body = "".join(self._html_row("td", row) for row in self.rows)
        return f'<table style="margin:0.5em 0">{head}<tbody>{body}</tbody></table>'

    def _html_row(self, tag: str, row: Sequence[str]) -> str:
        cells = []
        for column, cell in enumerate(row):
            layout = _NUMBER_STYLE if column in self.numeric else _TEXT_STYLE
            font = _CODE_CELL_STYLE if column in self.code and tag == "td" else ""
            cells.append(f'<{tag} style="{_CELL_STYLE}{layout}{font}">{escape(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"


@dataclass(frozen=True)
class Preformatted:
    """Lines whose layout matters."""

    lines: str

    def text(self) -> str:
        return printable_lines(self.lines)

    def html(self) -> str:
        return f'<pre style="{_CODE_STYLE}">{escape(self.lines)}</pre>'


@dataclass(frozen=True)
class Advice:
    """Something to try: why, and the command for it."""

    reason: str
    command: str


@dataclass(frozen=True)
class AdviceList:
    title: str
    items: Sequence[Advice]

    def text(self) -> str:
        lines = (f"  {item.reason}\n    {item.command}" for item in self.items)
        return printable_lines("\n".join([self.title, *lines]))

    def html(self) -> str:
        items = (
            f"<li>{escape(item.reason)}{Preformatted(item.command).html()}</li>"
            for item in self.items
        )
        return f"<p><b>{escape(self.title)}</b></p><ul>{''.join(items)}</ul>"


Block: TypeAlias = str | Table | Preformatted | AdviceList
"""A part of a result. A string is a paragraph."""


class Result(abc.ABC):
    """What a command found. It prints as the command does, and is rendered in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return plain(self)

    @abc.abstractmethod
    def _blocks(self) -> Iterator[Block]: ...

    def __str__(self) -> str:
        return to_text(self._blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return to_html(self._blocks())


def plain(value: Any) -> Any:
    """Data in JSON's own types. A dataclass gives its public fields, and infinity is "inf"."""
    match value:
        case enum.Enum():
            return value.value
        case Mapping():
            return {key: plain(item) for key, item in value.items()}
        case tuple() | list():
            return list(map(plain, value))
        case float() if math.isinf(value):
            return "inf"
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(getattr(value, name)) for name in names if not name.startswith("_")}
    return value


def columns(
    rows: Sequence[Sequence[str]], *, numeric: Collection[int] = (), gap: int = 2
) -> list[str]:
    """Aligns rows, with `numeric` columns to the right. Text that ends a row sets no width."""
    widths: Counter[int] = Counter()
    for row in rows:
        for column, cell in enumerate(row):
            if column in numeric or column < len(row) - 1:
                widths[column] = max(widths[column], min(len(cell), _WIDEST_COLUMN))

    def padded(column: int, cell: str) -> str:
        return (cell.rjust if column in numeric else cell.ljust)(widths[column])

    return [(" " * gap).join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and the number of the others."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def first_lines(lines: Sequence[str], most: int, remark: str = "") -> list[str]:
    """The first few lines, and one with the number of the others."""
    return [*lines[:most], *[f"and {len(lines) - most:,} more{remark}"] * (len(lines) > most)]


def to_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(printable_lines(b) if isinstance(b, str) else b.text() for b in blocks)


def to_html(blocks: Iterable[Block]) -> str:
    parts = (
        f'<p style="white-space:pre-wrap">{escape(b)}</p>' if isinstance(b, str) else b.html()
        for b in blocks
    )
    # The classes keep Jupyter's MathJax from typesetting what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def escape(text: str) -> str:
    """Text for an HTML element or a quoted attribute."""
    return html.escape(printable_lines(text))


def printable_lines(text: str) -> str:
    """As `printable`, but line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))


def format_bytes(size: int) -> str:
    scaled, unit = float(size), "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if scaled < 999.5:
            break
        scaled, unit = scaled / 1000, larger
    return f"{scaled:.3g} {unit}"
