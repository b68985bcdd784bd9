"""What a verification found."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphrewrite.display import Table, columns, first_lines, plain, to_html
from graphrewrite.escaping import printable
from graphrewrite.verification.locating.first_difference import FirstDifference, difference_lines

_LISTED = 20


class Outcome(str, enum.Enum):
    """Whether two models are equal, different, or could not be compared."""

    EQUAL = "equal"
    DIFFERENT = "different"
    UNVERIFIED = "unverified"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One output, or one updated variable, over all calls through one loader."""

    name: str
    loader: str
    outcome: Outcome
    calls: int
    max_absolute_error: float | None = None  # None where the values are not numbers.
    max_relative_error: float | None = None
    reason: str = ""
    # Measured where a threshold is given or the tolerance is exceeded, if they apply.
    cosine: float | None = None
    top1: float | None = None


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of comparing two models. It is true only when they are equal."""

    differences: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()  # Why something that had to be compared was not.
    comparisons: tuple[Comparison, ...] = ()
    unreached_branches: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    first_pass: str | None = None  # The first pass after which the models were not equal.
    first_difference: FirstDifference | None = None  # Only with `locate`.

    @property
    def outcome(self) -> Outcome:
        """A difference outweighs an obstacle."""
        if self.differences:
            return Outcome.DIFFERENT
        if self.obstacles or not self.comparisons:
            return Outcome.UNVERIFIED
        return Outcome.EQUAL

    def __bool__(self) -> bool:
        return self.outcome is Outcome.EQUAL

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid as JSON, where an infinite error is the string "inf"."""
        return {"outcome": self.outcome.value, **plain(self)}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        header = ["Loader", "Output", "Calls", "Abs. error", "Rel. error", "Cosine", "Top-1", ""]
        rows = [
            [row.loader, row.name, *_figures(row), row.outcome.value] for row in self.comparisons
        ]
        tables = [Table(header, rows, numeric=range(2, 7))] if rows else []
        return to_html([*tables, "\n".join(map(printable, self._findings()))])

    def _lines(self) -> Iterator[str]:
        yield from _table(self.comparisons)
        yield from self._findings()

    def _findings(self) -> Iterator[str]:
        yield from _section("Notes", self.notes)
        yield from _section("Branches that no input reached", self.unreached_branches)
        yield from _section("Obstacles", self.obstacles)
        yield from _section("Differences", self.differences)
        if self.first_difference:
            yield from _section("First difference", list(difference_lines(self.first_difference)))
        verdict = {
            Outcome.EQUAL: "The models are equal",
            Outcome.DIFFERENT: "The models are different",
            Outcome.UNVERIFIED: "Could not verify",
        }[self.outcome]
        yield f"{verdict}, first after {self.first_pass}." if self.first_pass else f"{verdict}."


@dataclass
class Findings:
    """What a verification has found so far."""

    comparisons: list[Comparison] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    unreached_branches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_difference: FirstDifference | None = None

    def result(self) -> Verification:
        """The findings, each once."""
        return Verification(
            differences=tuple(dict.fromkeys(self.differences)),
            obstacles=tuple(dict.fromkeys(self.obstacles)),
            comparisons=tuple(self.comparisons),
            unreached_branches=tuple(self.unreached_branches),
            notes=tuple(dict.fromkeys(self.notes)),
            first_difference=self.first_difference,
        )


def _table(comparisons: Sequence[Comparison]) -> Iterator[str]:
    for loader in dict.fromkeys(comparison.loader for comparison in comparisons):
        own = [comparison for comparison in comparisons if comparison.loader == loader]
        is_measured = any(row.cosine is not None or row.top1 is not None for row in own)
        titles = ["calls", "abs. error", "rel. error", *["   cosine", " top-1"] * is_measured]
        rows = [[f"  {row.name}", *_figures(row)[: len(titles)], row.outcome.value] for row in own]
        yield from columns(
            [[f"Loader: {loader}", *titles], *rows], numeric=range(1, len(titles) + 1)
        )
        yield ""


def _figures(row: Comparison) -> list[str]:
    errors = map(_number, (row.max_absolute_error, row.max_relative_error))
    return [str(row.calls), *errors, _number(row.cosine, ".6f"), _number(row.top1, ".4f")]


def _section(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"{title}:"
        yield from (f"  {item}" for item in first_lines(items, _LISTED))
        yield ""


def _number(value: float | None, spec: str = ".3g") -> str:
    return "-" if value is None else format(value, spec)
