"""A difference as text or tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from graphrewrite.display import Block, Table, counted
from graphrewrite.escaping import printable
from graphrewrite.views.difference import Change, Difference, GraphChanges

_CHANGES_OF_A_KIND = 8
_GRAPHS = 10
_VALUE_WIDTH = 70
_LINE_WIDTH = 140
_MARKS = {"removed": "-", "added": "+", "changed": "~"}


def format_difference(difference: Difference, *, in_full: bool = False) -> str:
    lines = []
    for title, changes in _sections(difference, in_full):
        lines += [title, *_lines(changes, in_full), ""]
    return "\n".join(map(printable, [*lines, *difference.notes, _verdict(difference)]))


def difference_blocks(difference: Difference, *, in_full: bool) -> Iterator[Block]:
    """For a notebook."""
    for title, changes in _sections(difference, in_full):
        rows = list(_rows(changes, in_full))
        yield Table(["", title, "Before", "After"], rows, code=(1, 2, 3)) if rows else title
    yield "\n".join([*difference.notes, _verdict(difference)])


def _sections(difference: Difference, in_full: bool) -> Iterator[tuple[str, Sequence[Change]]]:
    def section(title: str, changes: Sequence[Change]) -> list[tuple[str, Sequence[Change]]]:
        return [(title, changes)] if changes else []

    graphs = difference.graphs if in_full else difference.graphs[:_GRAPHS]
    yield from section("Interface", difference.interface)
    yield from section("Functions", difference.functions)
    yield from ((_title(graph), graph.changes) for graph in graphs)
    if hidden := len(difference.graphs) - len(graphs):
        yield f"Changes in {counted(hidden, 'more function')}; --all lists them.", ()
    yield from section("Metadata", difference.metadata)
    yield from section("Files", difference.files)
    yield from section("Weights", difference.weights)


def _title(graph: GraphChanges) -> str:
    before, after = graph.function_before, graph.function_after
    if not before:
        return "Top graph"
    return f"Function {before}" if before == after else f"Function {before} -> {after}"


def _by_kind(changes: Sequence[Change], in_full: bool) -> Iterator[tuple[str, list[Change], str]]:
    """For each kind its mark, the changes to show, and a remark on the others if there are any."""
    for kind, mark in _MARKS.items():
        listed = [change for change in changes if change.kind == kind]
        if in_full or len(listed) <= _CHANGES_OF_A_KIND + 1:
            yield mark, listed, ""
        else:
            rest = f"and {len(listed) - _CHANGES_OF_A_KIND:,} more; --all lists them"
            yield mark, listed[:_CHANGES_OF_A_KIND], rest


def _lines(changes: Sequence[Change], in_full: bool) -> Iterator[str]:
    for mark, shown, rest in _by_kind(changes, in_full):
        for change in shown:
            yield from _describe(change, mark, in_full)
        if rest:
            yield f"  {mark} {rest}"


def _rows(changes: Sequence[Change], in_full: bool) -> Iterator[list[str]]:
    for mark, shown, rest in _by_kind(changes, in_full):
        for change in shown:
            named = f"{change.node} = "  # The row has the name already.
            before, after = ((t or "").removeprefix(named) for t in (change.before, change.after))
            if before == after:
                after = "other contents"
            yield [
                mark,
                _subject(change),
                *((before, after) if in_full else _excerpts(before, after)),
            ]
        if rest:
            yield [mark, rest, "", ""]


def _subject(change: Change) -> str:
    return ": ".join(filter(None, (change.node, change.what)))


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """Of both, around the first place where they differ."""
    unequal = (i for i, (x, y) in enumerate(zip(before, after, strict=False)) if x != y)
    start = next(unequal, min(len(before), len(after)))
    return _excerpt(before, start, _VALUE_WIDTH), _excerpt(after, start, _VALUE_WIDTH)


def _describe(change: Change, mark: str, in_full: bool) -> Iterator[str]:
    subject = _subject(change)
    before, after = change.before, change.after
    if before is None or after is None:
        text = before or after or ""
        line = ": ".join(filter(None, (subject, text))) if change.what else text
        yield f"  {mark} {line if in_full else _excerpt(line, 0, _LINE_WIDTH)}"
    elif before == after:
        yield f"  {mark} {subject}: {_excerpt(before, 0, _VALUE_WIDTH)}, with other contents"
    else:
        if not in_full:
            before, after = _excerpts(before, after)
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
