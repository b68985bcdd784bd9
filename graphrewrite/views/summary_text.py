"""A summary as text or tables. That of an ordinary model fits on one screen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from graphrewrite.display import Block, Table, columns, counted, format_bytes
from graphrewrite.escaping import printable
from graphrewrite.ir.metadata.signatures import ServedSignature, ServedTensor
from graphrewrite.ir.serde.canonical_model import function_stem
from graphrewrite.pipeline.base import Guarantee, Pass
from graphrewrite.pipeline.dry_run import Forecast
from graphrewrite.views.example_features import feature_lines
from graphrewrite.views.summary import Summary
from graphrewrite.views.words import PAGE_WIDTH, shortened
from graphrewrite.views.xla_programs import program_heading, program_ops

_KINDS = {"saved_model": "SavedModel", "meta_graph": "MetaGraphDef", "graph_def": "GraphDef"}
_LABEL_WIDTH = 14
_MAX_INDENT = 20


@dataclass(frozen=True)
class _Limits:
    """None is no limit."""

    entries: int | None = 3
    ports: int | None = 4
    callees: int | None = 6
    call_lines: int | None = 9
    list_lines: int | None = 3
    features: int | None = 8
    name: int = 44
    width: int = PAGE_WIDTH - _LABEL_WIDTH


_NO_LIMITS = _Limits(None, None, None, None, None, None, 10**9)


def format_summary(
    summary: Summary,
    forecasts: Sequence[tuple[Pass, Forecast]],
    *,
    in_full: bool = False,
    width: int = PAGE_WIDTH,
) -> str:
    limits = replace(_NO_LIMITS if in_full else _Limits(), width=width - _LABEL_WIDTH)
    lines = [
        f"{'' if index else title:<{_LABEL_WIDTH}}{line}"
        for title, section in _sections(summary, forecasts, limits).items()
        for index, line in enumerate(section or ["none"])
    ]
    return "\n".join(map(printable, lines))


def summary_blocks(
    summary: Summary, forecasts: Sequence[tuple[Pass, Forecast]] | None, *, in_full: bool = False
) -> Iterator[Block]:
    """For a notebook."""
    limits = _NO_LIMITS if in_full else _Limits(entries=8, ports=12)
    sections = _sections(summary, forecasts, limits)
    yield "\n".join(sections.pop("Model"))
    del sections["Interface"]
    if rows := list(_interface_rows(summary.entries, limits)):
        yield Table(["Signature", "", "Key", "Type", "Tensor"], rows, code=(2, 3, 4))
    facts = (
        [title, "\n".join(map(printable, lines)) or "none"] for title, lines in sections.items()
    )
    yield Table((), list(facts), code=(1,))


def _interface_rows(entries: Mapping[str, ServedSignature], limits: _Limits) -> Iterator[list[str]]:
    shown, hidden = _split_entries(entries, limits)
    for name in shown:
        for index, row in enumerate(_tensor_rows(name, entries[name], limits)):
            yield ["" if index else name, *row, *[""] * (4 - len(row))]
    if hidden:
        yield [f"and {len(hidden):,} more", "", "", "", ""]


def _split_entries(names: Iterable[str], limits: _Limits) -> tuple[list[str], list[str]]:
    """Those to show, with the default first, and the others."""
    ordered = sorted(names, key=lambda name: name != "serving_default")
    shown = ordered[: limits.entries]
    return shown, ordered[len(shown) :]


def _tensor_rows(name: str, entry: ServedSignature, limits: _Limits) -> Iterator[tuple[str, ...]]:
    """The role, key, type and names of each tensor. Only a signature has keys."""
    for role, tensors in (("in", entry.inputs), ("out", entry.outputs)):
        shown = list(tensors.items())[: limits.ports]
        yield from ((role, name and key, _type(t), ", ".join(t.names)) for key, t in shown)
        if hidden := len(tensors) - len(shown):
            yield role, f"and {hidden:,} more"


def _sections(
    summary: Summary, forecasts: Sequence[tuple[Pass, Forecast]] | None, limits: _Limits
) -> dict[str, list[str]]:
    def listed(items: Iterable[str]) -> list[str]:
        return _wrapped(list(items), limits.width, limits.list_lines)

    def tally(counts: Mapping[str, int]) -> list[str]:
        return listed(f"{name or 'no device'} {count:,}" for name, count in counts.items())

    is_placed = any(summary.devices)
    features = list(feature_lines(summary.features, limits.features))
    sections = {
        "Model": list(_heading(summary)),
        "Interface": list(_interface(summary.entries, limits)),
        **({"Features": features} if features else {}),
        "Calls": list(_call_tree(summary, limits)),
        "Needed ops": tally(summary.needed_ops),
        "Unregistered": tally(summary.unregistered_ops),
        "Devices": tally(summary.devices) if is_placed else ["none are named"],
        "Control flow": listed(counted(n, name) for name, n in summary.control_flow.items()),
        "XLA": listed(counted(n, name) for name, n in summary.xla.items())
        + list(_programs(summary, limits)),
        "Variables": [_variables(summary)] if summary.variables else [],
        "Bytes": list(_bytes(summary, limits)),
    }
    if forecasts is not None:
        sections["Would change"] = list(_forecasts(forecasts, limits.width))
    return sections


def _heading(summary: Summary) -> Iterator[str]:
    tags = f" with the tags {','.join(summary.tags)}" if summary.tags else ""
    version = (
        f", from TensorFlow {summary.tensorflow_version}" if summary.tensorflow_version else ""
    )
    yield f"{_KINDS[summary.kind]}{tags}{version}"
    total, needed = summary.nodes, sum(summary.needed_ops.values())
    functions = len(summary.graphs) - 1
    where = f" in the top graph and {counted(functions, 'function')}" if functions else ""
    share = f"; the outputs need {needed:,}" if needed < total else ""
    yield f"{counted(total, 'node')}{where}{share}"


def _interface(entries: Mapping[str, ServedSignature], limits: _Limits) -> Iterator[str]:
    shown, hidden = _split_entries(entries, limits)
    for name in shown:
        rows = [
            (role, *([shortened(key, limits.name)] if key else []), *rest)
            for role, key, *rest in _tensor_rows(name, entries[name], limits)
        ]
        yield from [f"signature {name}"] if name else []
        yield from (f"{'  ' * bool(name)}{line}" for line in columns(rows))
    if names := [name or "declared tensors" for name in hidden]:
        yield from _wrapped([f"also {names[0]}", *names[1:]], limits.width, limits.list_lines)


def _type(port: ServedTensor) -> str:
    if port.kind == "dense":
        return f"{port.dtype or '?'}{port.shape}"
    return f"{port.kind} {port.dtype}{port.shape}" if port.dtype else port.kind


def _call_tree(summary: Summary, limits: _Limits) -> Iterator[str]:
    """Each function's callees are listed once, so that sharing and recursion cost nothing."""
    rows: list[tuple[str, ...]] = []
    seen: set[str] = set()
    pending = _callees(summary, "", 0, limits)
    while pending and len(rows) != limits.call_lines:
        depth, name, note = pending.pop()
        indent = "  " * min(depth, _MAX_INDENT)
        if name is None:
            rows.append((f"{indent}{note}",))
            continue
        graph = summary.graphs[name]
        notes = [counted(graph.nodes, "node"), "XLA" * graph.is_compiled, note]
        notes.append("as above" * (name in seen and bool(graph.calls)))
        rows.append((indent + shortened(name, limits.name + 12), ", ".join(filter(None, notes))))
        if name not in seen:
            seen.add(name)
            pending += _callees(summary, name, depth + 1, limits)
    yield from columns(rows)
    others = [name for name, graph in summary.graphs.items() if not graph.is_needed]
    if pending:
        yield "and more; --all lists them"
    if others:
        yield f"{counted(len(others), 'function')} that the outputs do not need"
    if not limits.call_lines:
        yield from columns([(f"  {n}", counted(summary.graphs[n].nodes, "node")) for n in others])


def _callees(
    summary: Summary, caller: str, depth: int, limits: _Limits
) -> list[tuple[int, str | None, str]]:
    """Last first. Functions that differ only by number share a line, if space is short."""
    calls = {n: c for n, c in summary.graphs[caller].calls.items() if summary.graphs[n].is_needed}
    is_crowded = limits.callees is not None and len(calls) > limits.callees
    families: dict[str, list[str]] = {}
    for name in sorted(calls, key=lambda name: (-summary.graphs[name].nodes, name)):
        families.setdefault(function_stem(name) if is_crowded else name, []).append(name)
    lines: list[tuple[int, str | None, str]] = []
    for first, *others in list(families.values())[: limits.callees]:
        times = f"{calls[first]:,} calls" if calls[first] > 1 else ""
        lines.append((depth, first, f"and {len(others):,} more so named" if others else times))
    if hidden := len(families) - len(lines):
        lines.append((depth, None, f"and {hidden:,} more"))
    return lines[::-1]


def _programs(summary: Summary, limits: _Limits) -> Iterator[str]:
    needed = [p for p in summary.xla_programs if summary.graphs[p.function].is_needed]
    for program in needed[: limits.entries] if limits.entries else summary.xla_programs:
        yield program_heading(program)
        lines = _wrapped(program_ops(program), limits.width - 2, limits.list_lines)
        yield from (f"  {line}" for line in lines)


def _variables(summary: Summary) -> str:
    elements = counted(summary.variable_elements, "element")
    return f"{summary.variables:,}, with {elements} in {format_bytes(summary.variable_bytes)}"


def _bytes(summary: Summary, limits: _Limits) -> Iterator[str]:
    constants = f" ({format_bytes(summary.constant_bytes)} of constants)"
    yield (
        ", ".join(
            f"{part} {format_bytes(size)}{constants * (part == 'graph')}"
            for part, size in summary.file_bytes.items()
        )
        or f"{format_bytes(summary.constant_bytes)} of constants"
    )
    largest = (weight for weight in summary.largest if weight.bytes >= 1000)
    rows = [
        (f"{format_bytes(w.bytes):>9}", shortened(w.name, limits.name + 8), w.type) for w in largest
    ]
    yield from columns(rows)


def _forecasts(forecasts: Sequence[tuple[Pass, Forecast]], width: int) -> Iterator[str]:
    groups: dict[str, list[str]] = {guarantee: [] for guarantee in get_args(Guarantee)}
    others = {Forecast.NEEDS_TENSORFLOW: "only TensorFlow can tell", Forecast.FAILS: "would fail"}
    for step, forecast in sorted(forecasts, key=lambda item: item[1]):
        # An edit that refuses merely does not apply, like `add_signature` where there is one.
        is_inapplicable = forecast is Forecast.FAILS and step.guarantee == "edit"
        if forecast is not Forecast.NO_CHANGE and not is_inapplicable:
            groups.setdefault(others.get(forecast, step.guarantee), []).append(step.name)
    for title, names in groups.items():
        if names:
            yield from _wrapped([f"{title}: {names[0]}", *names[1:]], width, None, indent="  ")


def _wrapped(
    items: Sequence[str], width: int, max_lines: int | None, indent: str = ""
) -> list[str]:
    """Items with commas between them, broken into lines only there."""
    lines: list[str] = []
    for index, item in enumerate(items):
        rest = f"and {len(items) - index:,} more"
        is_last_line = len(lines) == max_lines
        reserve = len(rest) + 2 if is_last_line and index < len(items) - 1 else 1
        if lines and len(lines[-1]) + 2 + len(item) + reserve <= width:
            lines[-1] += f", {item}"
        elif is_last_line:
            lines[-1] += f", {rest}"
            break
        else:
            lines[-1:] = [f"{lines[-1]},", indent + item] if lines else [item]
    return lines
