"""A sketch in Graphviz's language, and the pictures that `dot` makes of it."""

from __future__ import annotations

import base64
import html
import itertools
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator

import graphviz

from graphrewrite.display import counted
from graphrewrite.errors import UsageError
from graphrewrite.escaping import printable
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.views.drawing.sketch import Box, Sketch, Vertex, boxes_around
from graphrewrite.views.words import shortened

MISSING_DOT = (
    "Graphviz's `dot` program is not installed. Get it with `apt install graphviz`, "
    "`brew install graphviz` or `conda install graphviz`."
)
_TIMEOUT_SECONDS = 60
_FONT = "Helvetica,Arial,sans-serif"
_INK, _MUTED, _LINE, _VIOLET = "#1f2933", "#5f6c7b", "#8793a1", "#6d55c4"
_TEXT_WIDTH = 44
_NAME_WIDTH = 26
_DEVICES_IN_LEGEND = 6

# Fills by device type, for its first devices and then again.
_DEVICE_FILLS = {
    "CPU": ("#d3e5fb", "#c9eef2", "#b3cdf2", "#e2e0fa"),
    "GPU": ("#cdeec9", "#e6f2b5", "#a8dfc1", "#bddb9a"),
    "": ("#ecd9f7", "#fbd9e6", "#f3e4c2", "#dcc3ee"),
}
_NODE_STYLES = {
    "op": {},
    "control": {"color": _VIOLET, "penwidth": "1.5"},
    "auxiliary": {"color": "#c3cad3", "margin": "0.08,0.02", "height": "0.2"},
    "constant": {
        "shape": "note",
        "style": "filled",
        "color": "#b4bdc8",
        "margin": "0.1,0.03",
        "height": "0.24",
    },
    "variable": {"shape": "cylinder", "style": "filled", "margin": "0.1,0.08"},
    "port": {"color": _INK, "penwidth": "1.8"},
    "group": {"shape": "box3d", "style": "filled", "margin": "0.16,0.08"},
}
_MARK_COLORS = {"added": "#15803d", "removed": "#dc2626", "changed": "#d97706", "focus": "#db2777"}
_BOX_STYLES = {
    "function": {"color": "#b6c0cc", "fillcolor": "#f6f8fa", "style": "rounded,filled"},
    "control": {"color": "#b3a7dc", "fillcolor": "#f3f0fc", "style": "rounded,filled"},
    "xla": {"color": "#e8963a", "fillcolor": "#fff3e0", "style": "rounded,filled"},
    "scope": {"color": "#b6c0cc", "style": "rounded,dashed"},
}
_EDGE_STYLES = {
    "data": {},
    "control": {"style": "dashed", "arrowhead": "empty", "color": "#a4aeba"},
    # Written from its target to its source, so that the layout keeps a loop's head on top.
    "back": {"color": _VIOLET, "dir": "back", "weight": "0"},
}


def to_dot(sketch: Sketch) -> str:
    fills = _device_fills(vertex.device for vertex in sketch.vertices)
    root = graphviz.Digraph(
        "model",
        graph_attr={
            "fontname": _FONT,
            "nodesep": "0.22",
            "ranksep": "0.28",
            "pad": "0.15",
            "nslimit": "20",
        },
        node_attr={
            "fontname": _FONT,
            "shape": "box",
            "style": "rounded,filled",
            "color": _LINE,
            "margin": "0.12,0.05",
            "width": "0.4",
            "height": "0.3",
        },
        edge_attr={
            "fontname": _FONT,
            "fontsize": "9",
            "fontcolor": _MUTED,
            "color": _MUTED,
            "arrowsize": "0.6",
        },
    )
    boxes = dict.fromkeys(box for v in sketch.vertices for box in reversed([*boxes_around(v.box)]))
    graphs = {None: root} | {box: _cluster(box, index) for index, box in enumerate(boxes)}
    names = {vertex: f"n{index}" for index, vertex in enumerate(sketch.vertices)}
    for vertex, name in names.items():
        graphs[vertex.box].node(name, **_node_attributes(vertex, fills))
    for box in reversed(boxes):  # Inner ones first, since a subgraph is copied.
        graphs[box.parent].subgraph(graphs[box])
    for source, target, kind, label in sketch.edges:
        ends = (target, source) if kind == "back" else (source, target)
        root.edge(
            *(names[end] for end in ends),
            xlabel=f" {label} " if label else None,
            **_EDGE_STYLES[kind],
        )
    if legend := _legend(sketch.caption, fills):
        root.attr(label=legend, labelloc="b")  # Last, or the clusters would inherit it.
    return str(root.source)


def has_dot() -> bool:
    return shutil.which("dot") is not None


def render(source: str, format: str) -> bytes:
    """Runs `dot`. The graphviz package could, but not with a time limit."""
    if not has_dot():
        raise UsageError(f"{MISSING_DOT} A .dot file can be written without it.")
    command = ["dot", f"-T{format}", *(["-Gdpi=144"] if format == "png" else [])]
    advice = "Draw less, with --max_nodes, --function or --around."
    try:
        done = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"`dot` found no layout in {_TIMEOUT_SECONDS} s. {advice}") from None
    except OSError as error:
        raise UsageError(f"Cannot run `dot`: {error.strerror}.") from None
    if done.returncode or not done.stdout:
        cause = shortened(done.stderr.decode(errors="replace").strip(), 300)
        raise UsageError(f"`dot` failed: {cause or f'exit code {done.returncode}'}\n{advice}")
    return done.stdout


def image_address(svg: bytes) -> str:
    """For an `img` element, in which an SVG can neither run a script nor restyle the page."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _device_fills(devices: Iterable[str]) -> dict[str, str]:
    palettes = {kind: itertools.cycle(colors) for kind, colors in _DEVICE_FILLS.items()}
    fills = {}
    for name in sorted(set(devices) - {""}):
        device = parse_device(name)
        kind = device.type if device else None
        fills[name] = next(palettes.get(kind or "", palettes[""]))
    return fills


def _cluster(box: Box, index: int) -> graphviz.Digraph:
    color = "#b45f06" if box.kind == "xla" else _INK
    rows = [_text(box.title, 10, color, is_bold=True)]
    attributes = {"label": _table(rows, "left"), "labeljust": "l", "labelloc": "t", "margin": "9"}
    tooltip = _tooltip(f"{box.title} {box.detail}")
    attributes |= {"tooltip": tooltip, **_BOX_STYLES[box.kind]}
    return graphviz.Digraph(f"cluster_{index}", graph_attr=attributes)


def _node_attributes(vertex: Vertex, fills: dict[str, str]) -> dict[str, str]:
    address = vertex.prefix + vertex.name
    attributes = {
        "label": _table(_node_rows(vertex), "center"),
        "tooltip": _tooltip(address if vertex.name and vertex.role != "group" else vertex.title),
        "fillcolor": fills.get(vertex.device, "#ffffff"),
        **_NODE_STYLES[vertex.role],
    }
    if vertex.mark:
        attributes |= {"color": _MARK_COLORS[vertex.mark], "penwidth": "2.4"}
    return attributes


def _node_rows(vertex: Vertex) -> Iterator[str]:
    """Auxiliary nodes and small constants are drawn small, with their names only in the tooltip."""
    is_minor = vertex.role in ("auxiliary", "constant")
    if not is_minor:
        color = _VIOLET if vertex.role == "control" else _INK
        yield _text(vertex.title, 11, color, is_bold=True)
    elif vertex.role == "auxiliary" or vertex.mark or not vertex.detail:
        yield _text(vertex.title, 9, _MUTED)
    is_weight = vertex.role == "constant" and re.match(r"\w+\[", vertex.detail)
    if vertex.name != vertex.title and (not is_minor or is_weight or vertex.mark):
        yield _text(_ending(vertex.name), 9, _MUTED)
    yield _text(vertex.detail, 9, _INK, width=_NAME_WIDTH + 6)
    if vertex.hidden_edges:
        yield _text(f"+ {counted(vertex.hidden_edges, 'edge')}", 8, _LINE)


def _ending(name: str) -> str:
    """The last scopes that fit. Like the whole name, they serve as an address."""
    if len(name) <= _NAME_WIDTH:
        return name
    scopes = name.split("/")
    kept = scopes[-2:]
    while len(kept) < len(scopes) and len("/".join(scopes[-len(kept) - 1 :])) < _NAME_WIDTH:
        kept = scopes[-len(kept) - 1 :]
    return "/".join(["…", *kept] if len(kept) < len(scopes) else kept)


def _legend(caption: str, fills: dict[str, str]) -> str:
    rows = [f"<tr><td>{_text(caption, 10, _MUTED, width=90)}</td></tr>"] if caption else []
    for device, fill in list(fills.items())[:_DEVICES_IN_LEGEND]:
        rows.append(f'<tr><td bgcolor="{fill}">{_text(device, 9, _INK, width=60)}</td></tr>')
    if len(fills) > _DEVICES_IN_LEGEND:
        rest = f"and {counted(len(fills) - _DEVICES_IN_LEGEND, 'more device')}"
        rows.append(f"<tr><td>{_text(rest, 9, _MUTED)}</td></tr>")
    return (
        f'<<table border="0" cellspacing="3" cellpadding="3">{"".join(rows)}</table>>'
        if rows
        else ""
    )


def _table(rows: Iterable[str], align: str) -> str:
    cells = "".join(f'<tr><td align="{align}">{row}</td></tr>' for row in rows if row)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>' if cells else ""


def _text(
    text: str, size: int, color: str, *, is_bold: bool = False, width: int = _TEXT_WIDTH
) -> str:
    if not text.strip():
        return ""
    # Graphviz reads both entities and backslashes.
    escaped = html.escape(shortened(printable(text), width)).replace("\\", "\\\\")
    styled = f"<b>{escaped}</b>" if is_bold else escaped
    return f'<font point-size="{size}" color="{color}">{styled}</font>'


def _tooltip(text: str) -> str:
    # Versions of Graphviz differ in how often they unescape a tooltip, so it gets a look-alike.
    return html.escape(shortened(printable(text), 1000)).replace(
        "\\", "\N{REVERSE SOLIDUS OPERATOR}"
    )
