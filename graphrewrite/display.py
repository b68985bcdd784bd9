"""Shows a result in a terminal and in a notebook. Text from a model stays text in both."""

from __future__ import annotations

import abc
import html
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphrewrite.escaping import printable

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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if i in self.numeric else str.ljust for i in range(len(widths))]
        return "\n".join(
            "   ".join(
                pad(c, width) for pad, c, width in zip(pads, row, widths, strict=True)
            ).rstrip()
            for row in rows
        )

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
        return _printable_lines(self.lines)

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
        return _printable_lines("\n".join([self.title, *lines]))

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

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""

    @abc.abstractmethod
    def _blocks(self) -> Iterator[Block]: ...

    def __str__(self) -> str:
        return to_text(self._blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return to_html(self._blocks())


def to_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(_printable_lines(b) if isinstance(b, str) else b.text() for b in blocks)


def to_html(blocks: Iterable[Block]) -> str:
    parts = (
        f'<p style="white-space:pre-wrap">{escape(b)}</p>' if isinstance(b, str) else b.html()
        for b in blocks
    )
    # The classes keep Jupyter's MathJax from typesetting what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def escape(text: str) -> str:
    """Text for an HTML element or a quoted attribute."""
    return html.escape(_printable_lines(text))


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
