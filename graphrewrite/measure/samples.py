"""The user's feeds in small batches, with the original model's answers to them on disk."""

import functools
import hashlib
import math
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from graphrewrite import progress
from graphrewrite.display import counted
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Feeds, Options
from graphrewrite.execution.rankings import is_ranking
from graphrewrite.execution.similarity import Thresholds
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.measure.accuracy import Accuracy, Tally
from graphrewrite.runtime.worker import timing
from graphrewrite.runtime.worker.messages import Array, Crashed, Load, Rejected, Run
from graphrewrite.runtime.worker.process import Worker

Answerer: TypeAlias = Callable[[Sequence[Inputs]], Iterator[Mapping[str, Array]]]
"""Makes calls on a model, from its initial state, and gives the outputs of each by their keys."""

MAX_BATCH = 32
_MIN_ROWS, _MIN_ROWS_FOR_TOP1 = 32, 64
_MIN_BATCHES = 8
_MAX_CHOOSING_ROWS = 512
_VERIFIED_BATCHES = 2


def answerer(
    worker: Worker,
    load: Load,
    request: Callable[[Inputs], Run],
    keys: Collection[str],
    options: Options,
    *,
    has_state: bool,
) -> Answerer:
    """For a model that stays loaded in the worker. `keys` name the fetches of a request."""

    def answers(calls: Sequence[Inputs]) -> Iterator[Mapping[str, Array]]:
        worker.configure(options.op_libraries, timeout=options.timeout)
        if has_state:
            worker.ask(timing.close, load)
        for run in map(request, calls):
            yield dict(zip(keys, worker.ask(timing.answer, load, run), strict=True))

    return answers


def read_calls(feeds: Feeds | None, entries: Sequence[Entry]) -> dict[str, list[Inputs]]:
    """As `assign`. A model with a fixed batch size takes more rows too, as several calls."""
    sizes = {entry.name: _fixed_batch_size(entry) for entry in entries}
    freed = [_with_free_batch(entry) if sizes[entry.name] else entry for entry in entries]
    calls = assign(read_feeds(feeds), freed)
    for name, size in sizes.items():
        if size:
            calls[name] = [part for call in calls[name] for part in _in_parts_of(size, call)]
    return calls


def as_feeds(calls: Sequence[Inputs], entry: Entry) -> list[Mapping[str, Any]]:
    """Feeds that make these calls on that entry alone."""
    return [call if entry.signature is None else {entry.signature: call} for call in calls]


def first_batches(calls: Sequence[Inputs], entry: Entry) -> list[Inputs]:
    """Enough for `verify`, which holds all that it compares in memory."""
    batches = in_batches(calls, entry)
    return batches[1::2][:_VERIFIED_BATCHES] or batches


def in_batches(calls: Sequence[Inputs], entry: Entry, most: int = MAX_BATCH) -> list[Inputs]:
    """Cuts the calls into enough batches to part them, of at most so many rows."""
    total = sum(rows_of(call, entry) for call in calls)
    size = min(most, math.ceil(total / _MIN_BATCHES))
    batches: list[Inputs] = []
    for call in calls:
        names = _inputs_with_rows(call, entry)
        starts = range(0, len(call[names[0]]), size) if names else ()
        batches += [{**call, **{n: call[n][i : i + size] for n in names}} for i in starts] or [call]
    return batches


def rows_of(call: Inputs, entry: Entry) -> int:
    names = _inputs_with_rows(call, entry)
    return len(call[names[0]]) if names else _fixed_batch_size(entry) or 1


def require_enough(calls: Sequence[Inputs], entry: Entry, floor: Thresholds) -> None:
    """Refuses feeds that are too few to choose by one half, and judge by the other."""
    needed = _MIN_ROWS if floor.min_top1 is None else _MIN_ROWS_FOR_TOP1
    seen: set[bytes] = set()
    rows = 0
    for row in in_batches(calls, entry, 1):
        key = hashlib.sha256(pickle.dumps([*map(_content, row.values())])).digest()
        if key not in seen:
            seen.add(key)
            rows += rows_of(row, entry)
        if rows >= needed and len(seen) > 1:
            return
    flag = "--min_cosine" if floor.min_top1 is None else "--min_top1"
    given = f"The feeds have {counted(rows, 'distinct row')}" if calls else "There are no --feeds"
    raise UsageError(
        f"{given}, and a search under {flag} needs at least {needed} real ones, in calls that can "
        "be parted: it chooses by one half, and judges by the other. Some hundreds are better."
    )


class Samples:
    """Every other batch is for calibrating and choosing, and the rest is held out for judging.

    Where there are too few to part, both are the same.
    """

    def __init__(
        self,
        batches: Sequence[Inputs],
        model: Model,
        entry: Entry,
        original: Answerer,
        folder: Path,
    ) -> None:
        self._entry, self._original, self._folder = entry, original, folder
        scope = Scope.of(model, [entry])
        self._rankings = {key: is_ranking(scope, port) for key, port in entry.outputs.items()}
        self.is_parted = len(batches) > 1 and self.rows(batches) >= _MIN_ROWS
        self.choosing = self.held_out = list(batches)
        if self.is_parted:
            # They are spread over the feeds, which may be sorted.
            step = max(2, math.ceil(self.rows(batches) / _MAX_CHOOSING_ROWS))
            self.choosing = list(batches[::step])
            self.held_out = [batch for index, batch in enumerate(batches) if index % step]

    def rows(self, batches: Sequence[Inputs]) -> int:
        return sum(rows_of(batch, self._entry) for batch in batches)

    def on_choosing(self, answers: Answerer, most_rows: int | None = None) -> Accuracy:
        """With `most_rows`, on about that many of the first."""
        share = min(1, (most_rows or math.inf) / self.rows(self.choosing))
        batches = self.choosing[: math.ceil(share * len(self.choosing))]
        return self._measure(answers, batches, self._files[0])

    def on_held_out(self, answers: Answerer) -> Accuracy:
        return self._measure(answers, self.held_out, self._files[-1])

    def notes(self, floor: Thresholds) -> Iterator[str]:
        """What the figures on the held-out rows can show."""
        rows = self.rows(self.held_out)
        if not self.is_parted:
            yield (
                f"The feeds have only {counted(rows, 'row')}, too few to hold any out, so other "
                "inputs may fare worse than these figures say"
            )
            return
        yield f"The accuracy is that of {rows} rows that were not used for calibrating or choosing"
        if floor.min_top1 and rows * (1 - floor.min_top1) < 1:
            yield f"A single one is {1 / rows:.1%} of them, so more would judge --min_top1 better"

    def _measure(self, answers: Answerer, batches: Sequence[Inputs], path: Path) -> Accuracy:
        tallies = {key: Tally(is_ranking=flag) for key, flag in self._rankings.items()}
        with path.open("rb") as file:
            for actual in answers(batches):
                for key, expected in pickle.load(file).items():
                    tallies[key].add(expected, actual[key])
        return Accuracy({key: tally.result() for key, tally in tallies.items()}, len(batches))

    @functools.cached_property
    def _files(self) -> list[Path]:
        parts = [self.choosing, self.held_out][: 1 + self.is_parted]
        paths = [self._folder / f"answers_{index}" for index in range(len(parts))]
        for path, batches in zip(paths, parts, strict=True):
            progress.report(f"Running the original on {counted(self.rows(batches), 'row')}")
            try:
                with path.open("wb") as file:
                    for outputs in self._original(batches):
                        pickle.dump(outputs, file)
            except (Rejected, Crashed) as error:
                raise ModelError(f"The model does not run on the feeds: {error}") from None
        return paths


def _content(array: Array) -> object:
    return array.tolist() if array.dtype == object else array.tobytes()


def _inputs_with_rows(call: Inputs, entry: Entry) -> list[str]:
    """Those along which a call can be cut: all that have a free first axis, or none."""
    ports = [entry.inputs[name] for name in call]
    free = [p for p in ports if call[p.name].ndim and (p.shape is None or p.shape[0] is None)]
    is_composite = any(port.name != port.address.key for port in ports)
    is_waveform = len(free) == 1 and free[0].dtype.is_floating and call[free[0].name].ndim == 1
    is_aligned = len({len(call[port.name]) for port in free}) == 1
    return [port.name for port in free] if is_aligned and not (is_composite or is_waveform) else []


def _fixed_batch_size(entry: Entry) -> int | None:
    sizes = {port.shape[0] if port.shape else None for port in entry.inputs.values()}
    has_rows = sizes == {1} or any(len(port.shape or ()) > 1 for port in entry.inputs.values())
    return sizes.pop() if len(sizes) == 1 and has_rows else None


def _with_free_batch(entry: Entry) -> Entry:
    ports = {k: replace(p, shape=(None, *(p.shape or ())[1:])) for k, p in entry.inputs.items()}
    return replace(entry, inputs=ports)


def _in_parts_of(size: int, call: Inputs) -> list[Inputs]:
    """The last rows may not fill a call."""
    count = min(map(len, call.values()), default=size)
    if count < size:
        raise UsageError(f"The feeds have {counted(count, 'row')}, but the model takes {size}.")
    starts = range(0, count - size + 1, size)
    return [{name: value[i : i + size] for name, value in call.items()} for i in starts]
