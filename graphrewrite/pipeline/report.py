"""What a pipeline did. `protos/report.proto` defines the JSON form."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.display import Table, columns, plain, to_html
from graphrewrite.escaping import printable

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Skip:
    """A candidate that a pass left alone. `function` is empty in the top graph."""

    function: str
    node: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Size:
    """The nodes of all graphs, and the functions."""

    nodes: int
    functions: int


@dataclass(frozen=True, kw_only=True)
class PassReport:
    """What one pass did. The rounds of a repeated pass are added up."""

    name: str
    text: str
    """The pass with its options, as pipeline text."""
    guarantee: str
    changed: bool
    seconds: float
    nodes_added: int
    nodes_removed: int
    nodes_changed: int
    functions_added: int
    functions_removed: int
    counts: Mapping[str, int]
    skips: tuple[Skip, ...]
    warnings: tuple[str, ...]
    errors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The largest error of each tensor that was approximated, relative to its largest element."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a pipeline did, pass by pass."""

    pipeline: str
    before: Size
    after: Size
    passes: tuple[PassReport, ...]

    def __str__(self) -> str:
        rows = [(e.name, f"{e.seconds:6.2f} s", describe_changes(e)) for e in self.passes]
        lines = []
        for entry, row in zip(self.passes, columns(rows, numeric=(1,)), strict=True):
            lines += [row, *(f"    {line}" for line in _details(entry))]
        return "\n".join(map(printable, [*lines, _totals(self)]))

    def _repr_html_(self) -> str:
        rows = [
            [
                entry.name,
                f"{entry.seconds:.2f} s",
                "\n".join(map(printable, [describe_changes(entry), *_details(entry)])),
            ]
            for entry in self.passes
        ]
        return to_html([Table(["Pass", "Time", "Changes"], rows, numeric=(1,)), _totals(self)])

    @property
    def changed(self) -> bool:
        """Whether any pass changed the model."""
        return any(entry.changed for entry in self.passes)

    @property
    def seconds(self) -> float:
        """The time that the passes took."""
        return sum(entry.seconds for entry in self.passes)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON's own types."""
        totals = {"changed": self.changed, "seconds": self.seconds}
        return {
            "format_version": FORMAT_VERSION,
            "pipeline": self.pipeline,
            **totals,
            **plain(self),
        }


def without_changes(entry: PassReport) -> PassReport:
    """The entry of a pass whose changes later passes have undone."""
    zeros: dict[str, Any] = {n: 0 for n in vars(entry) if n.startswith(("nodes_", "functions_"))}
    return dataclasses.replace(entry, changed=False, counts={}, **zeros)


def merge_rounds(first: PassReport, later: PassReport) -> PassReport:
    """One entry for two runs of a pass. Only the later run's skips still describe the model."""
    summed = [name for name in vars(first) if name.startswith(("seconds", "nodes_", "functions_"))]
    counts = {
        key: first.counts.get(key, 0) + later.counts.get(key, 0)
        for key in {**first.counts, **later.counts}
    }
    return dataclasses.replace(
        later,
        changed=first.changed or later.changed,
        counts=counts,
        errors={**first.errors, **later.errors},
        warnings=tuple(dict.fromkeys(first.warnings + later.warnings)),
        **{name: getattr(first, name) + getattr(later, name) for name in summed},
    )


_REASONS_SHOWN = 5
_ERRORS_SHOWN = 3


def _details(entry: PassReport) -> Iterator[str]:
    if entry.errors:
        yield _describe_errors(entry.errors)
    yield from _describe_skips(entry.skips)
    yield from (f"warning: {warning}" for warning in entry.warnings)


def _totals(report: Report) -> str:
    before, after = report.before, report.after
    return (
        f"Nodes: {before.nodes:,} -> {after.nodes:,}. "
        f"Functions: {before.functions:,} -> {after.functions:,}."
    )


def describe_changes(entry: PassReport) -> str:
    if not entry.changed:
        return "no change"
    nodes = {
        "added": entry.nodes_added,
        "removed": entry.nodes_removed,
        "changed": entry.nodes_changed,
    }
    functions = {"added": entry.functions_added, "removed": entry.functions_removed}
    parts = [
        f"{subject} {', '.join(f'{count:,} {verb}' for verb, count in counts.items() if count)}"
        for subject, counts in (("nodes:", nodes), ("functions:", functions))
        if any(counts.values())
    ]
    parts += [f"{name.replace('_', ' ')}: {count:,}" for name, count in entry.counts.items()]
    return "; ".join(parts) or "changed"


def group_skips(skips: Sequence[Skip]) -> list[tuple[str, list[Skip]]]:
    """Skips by reason, the commonest first."""
    groups: dict[str, list[Skip]] = {}
    for skip in skips:
        groups.setdefault(skip.reason, []).append(skip)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _describe_errors(errors: Mapping[str, float]) -> str:
    worst = sorted(errors.items(), key=lambda item: -item[1])[:_ERRORS_SHOWN]
    listed = ", ".join(f"{name} {error:.2g}" for name, error in worst)
    rest = f"; --json lists all {len(errors):,}" if len(errors) > len(worst) else ""
    return f"worst errors, relative to each tensor's largest element: {listed}{rest}"


def _describe_skips(skips: Sequence[Skip]) -> Iterator[str]:
    groups = group_skips(skips)
    for reason, group in groups[:_REASONS_SHOWN]:
        others = f" and {len(group) - 1:,} more" if len(group) > 1 else ""
        yield f"skipped {group[0].node or group[0].function}{others}: {reason}"
    if rest := groups[_REASONS_SHOWN:]:
        count = sum(len(group) for _, group in rest)
        yield f"skipped {count:,} more for other reasons; --json lists all"
