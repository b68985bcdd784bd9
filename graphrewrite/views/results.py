"""What `inspect`, `diff` and `draw` return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.display import (
    Advice,
    AdviceList,
    Block,
    Preformatted,
    Result,
    counted,
    escape,
    plain,
    to_html,
    to_text,
)
from graphrewrite.errors import UsageError
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Pass
from graphrewrite.pipeline.dry_run import Forecast
from graphrewrite.views.difference import Difference
from graphrewrite.views.difference_text import difference_blocks, format_difference
from graphrewrite.views.finding import Found, format_found, found_blocks
from graphrewrite.views.summary import Summary, summarize
from graphrewrite.views.summary_text import format_summary, summary_blocks
from graphrewrite.views.words import PAGE_WIDTH


@dataclass(frozen=True, kw_only=True, repr=False)
class Inspection(Result):
    """What is in a model, which passes would change it, and what to try next."""

    _summary: Summary
    _forecasts: Sequence[tuple[Pass, Forecast]]
    advice: Sequence[Advice]
    _in_full: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {
            **self._summary.to_dict(),
            "passes": {step.name: forecast.name.lower() for step, forecast in self._forecasts},
            "advice": plain(self.advice),
        }

    def format(self, width: int = PAGE_WIDTH) -> str:
        """As `str`, for a terminal of that width."""
        text = format_summary(self._summary, self._forecasts, in_full=self._in_full, width=width)
        return to_text([text, *self._advice()])

    def __str__(self) -> str:
        return self.format()

    def _blocks(self) -> Iterator[Block]:
        yield from summary_blocks(self._summary, self._forecasts, in_full=self._in_full)
        yield from self._advice()

    def _advice(self) -> list[AdviceList]:
        return [AdviceList("What to try:", self.advice)] if self.advice else []


@dataclass(frozen=True, kw_only=True, repr=False)
class TensorSearch(Result):
    """The tensors that match a pattern."""

    tensors: Sequence[Found]
    _are_inferred: bool
    _in_full: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"tensors": [tensor.to_dict() for tensor in self.tensors]}

    def __str__(self) -> str:
        return format_found(self.tensors, in_full=self._in_full, are_inferred=self._are_inferred)

    def _blocks(self) -> Iterator[Block]:
        return found_blocks(self.tensors, in_full=self._in_full, are_inferred=self._are_inferred)


@dataclass(frozen=True, kw_only=True, repr=False)
class Listing(Result):
    """Graphs with one line for each node, by name. The top graph's name is empty."""

    graphs: Mapping[str, str]

    def to_dict(self) -> dict[str, Any]:
        return {"graphs": [{"name": name, "text": text} for name, text in self.graphs.items()]}

    def _blocks(self) -> Iterator[Block]:
        return map(Preformatted, self.graphs.values())


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(Result):
    """How two models differ."""

    _changes: Difference
    _in_full: bool = False

    @property
    def is_same(self) -> bool:
        """Whether no difference was found."""
        return self._changes.is_same

    def to_dict(self) -> dict[str, Any]:
        return self._changes.to_dict()

    def __str__(self) -> str:
        return format_difference(self._changes, in_full=self._in_full)

    def _blocks(self) -> Iterator[Block]:
        return difference_blocks(self._changes, in_full=self._in_full)


@dataclass(frozen=True, kw_only=True, repr=False)
class Drawing(Result):
    """A graph in Graphviz's language, which a notebook shows as a picture."""

    source: str
    nodes: int  # As drawn, so a collapsed name scope counts as one.
    edges: int
    is_collapsed: bool
    output: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "nodes": self.nodes,
            "edges": self.edges,
            "collapsed": self.is_collapsed,
        }

    def _blocks(self) -> Iterator[Block]:
        size = f"A drawing of {counted(self.nodes, 'node')} and {counted(self.edges, 'edge')}."
        hint = "\nIt is collapsed. --around, --function or --max_nodes show more."
        yield (size if self.output is None else f"Wrote {self.output}") + hint * self.is_collapsed

    def _repr_html_(self) -> str:
        from graphrewrite.views.drawing import dot  # The other results do without Graphviz.

        try:
            svg = dot.render(self.source, "svg")
        except UsageError as error:
            return f"<p>{escape(str(error))}</p>"
        address = dot.image_address(svg)
        picture = f'<img src="{address}" alt="The graph" style="max-width:100%;background:white">'
        return picture + super()._repr_html_()


def model_html(model: Model) -> str:
    """A model in a notebook: its summary, without the passes, which take time to try."""
    return to_html(summary_blocks(summarize(model), None))
