"""A difference for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from graphrewrite.escaping import printable
from graphrewrite.views.difference import Change, Difference, GraphChanges
from graphrewrite.views.words import counted

_CHANGES_OF_A_KIND = 8
_GRAPHS = 10
_VALUE_WIDTH = 70
_LINE_WIDTH = 140
_MARKS = {"removed": "-", "added": "+", "changed": "~"}


def format_difference(difference: Difference, *, in_full: bool = False) -> str:
    def section(title: str, changes: Sequence[Change]) -> list[str]:
        return [title, *_lines(changes, in_full), ""] if changes else []

    graphs = difference.graphs if in_full else difference.graphs[:_GRAPHS]
    lines = section("Interface", difference.interface) + section("Functions", difference.functions)
    for graph in graphs:
        lines += section(_title(graph), graph.changes)
    if hidden := len(difference.graphs) - len(graphs):
        lines += [f"Changes in {counted(hidden, 'more function')}; --all lists them.", ""]
    lines += section("Metadata", difference.metadata) + section("Files", difference.files)
    lines += section("Weights", difference.weights)
    return "\n".join(map(printable, [*lines, *difference.notes, _verdict(difference)]))


def _title(graph: GraphChanges) -> str:
    before, after = graph.function_before, graph.function_after
    if not before:
        return "Top graph"
    return f"Function {before}" if before == after else f"Function {before} -> {after}"


def _lines(changes: Sequence[Change], in_full: bool) -> Iterator[str]:
    for kind, mark in _MARKS.items():
        listed = [change for change in changes if change.kind == kind]
        is_cut = not in_full and len(listed) > _CHANGES_OF_A_KIND + 1
        for change in listed[:_CHANGES_OF_A_KIND] if is_cut else listed:
            yield from _describe(change, mark, in_full)
        if is_cut:
            yield f"  {mark} and {len(listed) - _CHANGES_OF_A_KIND:,} more; --all lists them"


def _describe(change: Change, mark: str, in_full: bool) -> Iterator[str]:
    subject = ": ".join(filter(None, (change.node, change.what)))
    before, after = change.before, change.after
    if before is None or after is None:
        text = before or after or ""
        line = ": ".join(filter(None, (subject, text))) if change.what else text
        yield f"  {mark} {line if in_full else _excerpt(line, 0, _LINE_WIDTH)}"
    elif before == after:
        yield f"  {mark} {subject}: {_excerpt(before, 0, _VALUE_WIDTH)}, with other contents"
    else:
        if not in_full:
            unequal = (i for i, (x, y) in enumerate(zip(before, after, strict=False)) if x != y)
            start = next(unequal, min(len(before), len(after)))
            before, after = (_excerpt(text, start, _VALUE_WIDTH) for text in (before, after))
        if len(line := f"  {mark} {subject}: {before} -> {after}") <= _LINE_WIDTH:
            yield line
        else:
            yield from (f"  {mark} {subject}:", f"         {before}", f"      -> {after}")


def _excerpt(text: str, position: int, width: int) -> str:
    """About `width` characters, with that at `position` among them."""
    start = position - width // 4 if position > width * 2 // 3 else 0
    end = start + width
    return f"{'...' * bool(start)}{text[start:end]}{'...' * (len(text) > end)}"


def _verdict(difference: Difference) -> str:
    if difference.is_same:
        return "The models are the same."
    nodes: Counter[str] = Counter()
    for graph in difference.graphs:
        kinds = {c.node: "changed" if c.what else c.kind for c in graph.changes if c.node}
        nodes.update(kinds.values())
    functions = Counter[str](change.kind for change in difference.functions)
    functions["changed"] = sum(bool(graph.function_before) for graph in difference.graphs)
    sentences = ["The models differ."]
    for noun, counts in (("Nodes", nodes), ("Functions", functions)):
        if listed := ", ".join(f"{counts[kind]:,} {kind}" for kind in _MARKS if counts[kind]):
            sentences.append(f"{noun}: {listed}.")
    sentences.append(f"Interface: {'changed' if difference.interface else 'same'}.")
    sentences.append(f"Checkpoint: {'changed' if difference.weights else 'same'}.")
    return " ".join(sentences)
