"""A report as one page that needs nothing else.

It is built as a tree, so no text from a model can become markup. Drawings are images, and the
page forbids itself scripts and requests.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element, tostring

from graphrewrite.display import counted, first_lines, format_bytes
from graphrewrite.errors import UsageError
from graphrewrite.escaping import printable
from graphrewrite.ir.model import Model
from graphrewrite.pipeline.base import Pass
from graphrewrite.pipeline.report import PassReport, Report, Skip, describe_changes, group_skips
from graphrewrite.views.drawing import dot
from graphrewrite.views.drawing.collapsing import collapsed
from graphrewrite.views.drawing.places import Place, PlaceRecorder
from graphrewrite.views.drawing.sketch import Sketch
from graphrewrite.views.drawing.sketching import sketch_outputs
from graphrewrite.views.summary import Summary, summarize

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PLACES_SHOWN = 3
_NARROWEST = 300
_ROWS_SHOWN = 12
_NAMES_SHOWN = 20
_VERDICTS = {
    "equal": "Verified: the models are equal",
    "different": "The models are different",
    "unverified": "Could not verify",
}

_Content: TypeAlias = "Element | str | Iterable[_Content] | None"


class HtmlReport:
    """Make it before the passes run, and let it see each of them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._before = summarize(model)
        self._sketch_before = collapsed(sketch_outputs(model))
        self._recorder = PlaceRecorder(model)
        self._places: dict[str, list[Place]] = {}
        self._watch = contextlib.ExitStack()

    def before_pass(self, step: Pass) -> None:
        self._watch.enter_context(self._recorder.watching(self._places.setdefault(str(step), [])))

    def after_pass(self, step: Pass, report: PassReport) -> None:
        self._watch.close()

    def render(
        self, report: Report, *, source: str, outcome: str, verification: Mapping[str, Any] | None
    ) -> str:
        """`outcome` says what was written. `verification` is in its JSON form."""
        places = dict(self._places)
        after = summarize(self._model)
        sketch_after = collapsed(sketch_outputs(self._model))
        head = _tag(
            "head",
            _tag("meta", charset="utf-8"),
            _tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
            Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            _tag("title", f"graphrewrite: {source}"),
            _style(),
        )
        body = _tag(
            "body",
            _header(report, source, outcome, verification),
            _figures(self._before, after),
            _tag("h2", "Passes"),
            [_pass(e, places.pop(e.text, []) if e.changed else []) for e in report.passes],
            None if report.passes else _tag("p", "None were asked for.", class_="quiet"),
            _verification(verification),
            _tag("h2", "The whole model"),
            _pair(self._sketch_before, sketch_after),
        )
        page = tostring(_tag("html", head, body, lang="en"), encoding="unicode", method="html")
        return f"<!doctype html>\n{page}\n"


def _header(
    report: Report, source: str, outcome: str, verification: Mapping[str, Any] | None
) -> Element:
    state = verification["outcome"] if verification else "none"
    return _tag(
        "header",
        _tag("p", "graphrewrite report", class_="quiet"),
        _tag("h1", source),
        _tag(
            "p",
            _tag("code", report.pipeline or "No passes"),
            f" took {report.seconds:.2f} s. {outcome}",
        ),
        _tag(
            "a", _VERDICTS.get(state, "Not verified"), class_=f"badge {state}", href="#verification"
        ),
    )


def _figures(before: Summary, after: Summary) -> Iterator[Element]:
    def figures(summary: Summary) -> dict[str, str]:
        return {
            "Nodes": f"{summary.nodes:,}",
            "Needed nodes": f"{sum(summary.needed_ops.values()):,}",
            "Functions": f"{len(summary.graphs) - 1:,}",
            "Variables": f"{summary.variables:,}",
            "Size of variables": format_bytes(summary.variable_bytes),
            "Size of constants": format_bytes(summary.constant_bytes),
        }

    old, new = figures(before), figures(after)
    cards = (
        _tag(
            "div",
            _tag("span", name, class_="quiet"),
            _tag("span", f"{old[name]} → ", class_="was") if old[name] != now else None,
            _tag("b", now),
        )
        for name, now in new.items()
    )
    yield _tag("div", cards, class_="figures")
    counts = {op: (before.ops.get(op, 0), after.ops.get(op, 0)) for op in before.ops | after.ops}
    changed = sorted(
        (op for op, (a, b) in counts.items() if a != b),
        key=lambda op: (-abs(counts[op][1] - counts[op][0]), op),
    )
    rows = [
        (op, *(f"{n:,}" for n in counts[op]), f"{counts[op][1] - counts[op][0]:+,}")
        for op in changed
    ]
    if rows:
        summary = _tag("summary", f"{counted(len(rows), 'op')} changed in number")
        yield _tag("details", summary, _table(("Op", "Before", "After", "Change"), rows))


def _pass(entry: PassReport, places: Sequence[Place]) -> Element:
    groups = group_skips(entry.skips)
    hidden = sum(len(group) for _, group in groups[_ROWS_SHOWN:])
    return _tag(
        "section",
        _tag(
            "h3",
            _tag("code", entry.text),
            _tag("span", entry.guarantee, class_="badge"),
            _tag("span", describe_changes(entry), class_="effect"),
            _tag("span", f"{entry.seconds:.2f} s", class_="quiet"),
        ),
        [_tag("p", warning, class_="warning") for warning in entry.warnings[:_ROWS_SHOWN]],
        [_skips(reason, group) for reason, group in groups[:_ROWS_SHOWN]],
        _tag("p", f"Skipped {hidden:,} more, for other reasons.", class_="quiet")
        if hidden
        else None,
        [_place(place, is_open=not index) for index, place in enumerate(places[:_PLACES_SHOWN])],
        class_="pass" if entry.changed else "pass idle",
    )


def _skips(reason: str, skips: Sequence[Skip]) -> Element:
    names = [" in ".join(filter(None, (skip.node, skip.function))) for skip in skips]
    return _tag("details", _tag("summary", f"Skipped {len(skips):,}: {reason}"), _list(names))


def _place(place: Place, *, is_open: bool) -> Element:
    caption = f"{counted(place.edited, 'node')} in {place.function or 'the top graph'}"
    caption += ", drawn in part" * place.is_cut
    caption += f", and {counted(place.alike, 'place')} like it" * bool(place.alike)
    keys = (_tag("span", mark, class_=f"key {mark}") for mark in ("removed", "added", "changed"))
    details = _tag(
        "details",
        _tag("summary", caption),
        _pair(place.before, place.after),
        _tag("p", keys, class_="keys"),
    )
    if is_open:
        details.set("open", "")
    return details


def _pair(before: Sketch, after: Sketch) -> Element:
    if not dot.has_dot():
        return _tag("p", f"There is no drawing. {dot.MISSING_DOT}", class_="quiet")
    return _tag("div", _figure("Before", before), _figure("After", after), class_="pair")


def _figure(side: str, sketch: Sketch) -> Element:
    caption = _tag("figcaption", side)
    try:
        svg = dot.render(dot.to_dot(sketch), "svg")
    except UsageError as error:  # The rest of the page is still worth having.
        return _tag("figure", caption, _tag("p", str(error), class_="quiet"))
    source = dot.image_address(svg)
    picture = _tag("img", src=source, alt=f"{side}: {counted(len(sketch.vertices), 'node')}")
    # The hidden checkbox switches between fitting the page and full size, without a script.
    zoomable = _tag("label", _tag("input", type="checkbox"), picture)
    # Both sides get one scale, and a row each if that would be too small.
    size = re.search(rb'<svg width="([0-9]+)', svg)
    width = max(int(size[1]) if size else 0, _NARROWEST)
    return _tag("figure", caption, zoomable, style=f"flex: {width} 1 {width}px")


def _verification(result: Mapping[str, Any] | None) -> Iterator[Element]:
    yield _tag("h2", "Verification", id="verification")
    if result is None:
        yield _tag(
            "p", "The models were not run. ", _tag("code", "--verify"), " compares their results."
        )
        return
    blame = f", first after {result['first_pass']}" if result.get("first_pass") else ""
    yield _tag(
        "p", _tag("span", _VERDICTS[result["outcome"]] + blame, class_=f"badge {result['outcome']}")
    )
    for key in ("differences", "obstacles", "unreached_branches", "notes"):
        if result.get(key):
            yield _tag("h4", key.replace("_", " ").capitalize())
            yield _list(result[key])
    rows = [
        (
            row["name"],
            row["loader"],
            row["outcome"],
            f"{row['calls']:,}",
            *(_error(row[f"max_{kind}_error"]) for kind in ("absolute", "relative")),
        )
        for row in sorted(result["comparisons"], key=lambda row: row["outcome"] == "equal")
    ]
    if rows:
        header = ("Output", "Loader", "Outcome", "Calls", "Absolute error", "Relative error")
        yield _table(header, rows[: _NAMES_SHOWN * 5], texts=3)
    if len(rows) > _NAMES_SHOWN * 5:
        yield _tag("p", f"and {len(rows) - _NAMES_SHOWN * 5:,} more", class_="quiet")


def _error(error: float | str | None) -> str:
    return "-" if error is None else f"{float(error):.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], *, texts: int = 1) -> Element:
    """The first `texts` columns hold text, and the others numbers."""

    def row(tag: str, cells: Sequence[str]) -> Element:
        return _tag(
            "tr",
            (_tag(tag, c, class_="text" if i < texts else "number") for i, c in enumerate(cells)),
        )

    return _tag(
        "div",
        _tag("table", row("th", header), (row("td", cells) for cells in rows)),
        class_="scroll",
    )


def _list(items: Sequence[str]) -> Element:
    return _tag("ul", (_tag("li", item) for item in first_lines(items, _NAMES_SHOWN)))


def _style() -> Element:
    style = Element("style")
    style.text = resources.files("graphrewrite.views").joinpath("report.css").read_text("utf-8")
    return style


def _tag(tag: str, /, *content: _Content, **attributes: str) -> Element:
    element = Element(tag, {name.rstrip("_"): value for name, value in attributes.items()})
    _append(element, content)
    return element


def _append(element: Element, content: _Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + printable(content)
    elif isinstance(content, str):
        element.text = (element.text or "") + printable(content)
    elif content is not None:
        for item in content:
            _append(element, item)
