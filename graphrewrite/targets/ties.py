"""Allows for the order in which another runtime selects candidates with equal scores.

A copy of A records the scores that each TopK and non-max suppression sees and selects. Results of
B whose scores are tied may then swap places. Where a selected score is tied with one that was not
selected, either choice is right, so those results are not compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrewrite import Builder, DType, Node, Value
from graphrewrite.errors import EditError, ModelError, PassError
from graphrewrite.execution.planning import probes
from graphrewrite.execution.staging.copies import reopened
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import is_alike
from graphrewrite.passes.functions.inline_functions import InlineFunctions
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker.messages import Array, Rejected
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.stored_answers import AnsweredCall

_TOP_KS = ("TopK", "TopKV2")
_COMBINED = "CombinedNonMaxSuppression"
_SUPPRESSIONS = (_COMBINED, "NonMaxSuppression", *(f"NonMaxSuppressionV{n}" for n in (2, 3, 4)))
_TIE = 5e-7
"""Scores this close, as a share of their size, are equal but for their last bits."""


class Untied(NamedTuple):
    """B's answers with the choices that A made among ties."""

    calls: list[AnsweredCall]
    notes: list[str]
    obstacles: list[str]


class _Selection(NamedTuple):
    """One run of a selecting node. The arrays have one element for each selected candidate."""

    groups: Array  # Neighbours with tied scores have the same number.
    is_open: Array  # Whether another candidate could have been selected here.


def without_ties(
    stage: Stage, calls: Sequence[AnsweredCall], worker: Worker, folder: Path
) -> Untied | None:
    """None if ties explain nothing."""
    if not stage.serving.find(*_TOP_KS, *_SUPPRESSIONS):
        return None
    try:
        observed = list(_observe(stage, calls, worker, folder))
    except (EditError, ModelError, PassError, Rejected):
        return None
    untied: list[AnsweredCall] = []
    changed: dict[str, None] = {}
    compared: set[str] = set()
    for (call, answer), outputs in zip(calls, observed, strict=True):
        new = dict(answer)
        for key, (ours, selections) in outputs.items():
            new[key], is_compared = _aligned(ours, answer[key], selections)
            compared.update([key] * is_compared)
            if not np.array_equal(new[key], answer[key]):
                changed[key] = None
        untied.append((call, new))
    notes = [f"{key} depends on the order of equal scores, in which B differs" for key in changed]
    obstacles = [
        f"{key} depends on the order of equal scores for every input that was tried; give real "
        "inputs with --feeds"
        for key in changed
        if key not in compared
    ]
    return Untied(untied, notes, obstacles) if changed else None


def _observe(
    stage: Stage, calls: Sequence[AnsweredCall], worker: Worker, folder: Path
) -> Iterator[dict[str, tuple[Array, list[_Selection]]]]:
    """For each call and output: A's value, and the selections that it depends on."""
    (entry,), copy = stage.entries, reopened(stage.model)
    run_pipeline(copy, [InlineFunctions()])
    before: dict[str, list[Node]] = {}
    for key, port in entry.outputs.items():
        value = copy.graph.value(port.address.tensor).source
        found = Scope(copy, [value.node]).find(*_TOP_KS, *_SUPPRESSIONS)
        is_scores = value.node.op in _TOP_KS and value.index == 0  # No order changes these.
        before[key] = [node for node in found if not (is_scores and node is value.node)]
    nodes = list(dict.fromkeys(itertools.chain(*before.values())))
    for number, node in enumerate(nodes):
        _add_probe(node, number)
    reading = probes.finish(copy, DType.STRING)
    worker.ask(Host.load, stage.load_copy(copy, folder / "ties"))
    for call, _ in calls:
        values = worker.ask(Host.run, entry.request(call.inputs))
        runs: dict[Node, list[_Selection]] = {node: [] for node in nodes}
        for record in worker.ask(Host.run, reading)[0].tolist():
            index, count, data = record.split(b":", 2)
            selected, candidates = np.split(probes.parse_tensor(data), [int(count)], axis=-1)
            node = nodes[int(index)]
            runs[node].append(_ties_among(selected, candidates, node.op))
        yield {
            key: (value, [each for node in before[key] for each in runs[node]])
            for key, value in zip(entry.outputs, values, strict=True)
        }


def _add_probe(node: Node, number: int) -> None:
    """It records the selected scores and then all, side by side."""
    b, results = Builder(node), node.graph.copy([node])[node].outputs
    scores: Value = node.inputs[0 if node.op in _TOP_KS else 1]
    if node.op in _TOP_KS:
        selected = results[0]
    elif node.op == _COMBINED:
        selected, scores = results[1], b.Reshape(scores, b.Pack([b.Size(results[3]), -1]))
    else:
        indices = (
            b.Slice(results[0], [0], b.Reshape(results[1], [1])) if results[1:] else results[0]
        )
        selected = b.GatherV2(scores, indices, 0)
    count = b.StridedSlice(b.Shape(selected), [-1], [0], [1], shrink_axis_mask=1)
    both = b.SerializeTensor(b.ConcatV2([selected, scores], -1))
    record = b.StringJoin([f"{number}".encode(), b.AsString(count), both], separator=":")
    node.add_control_inputs([probes.record(b, record)])


def _ties_among(selected: Array, candidates: Array, op: str) -> _Selection:
    groups, is_open = np.zeros(selected.shape, int), np.zeros(selected.shape, bool)
    tie = 0 if selected.dtype.kind in "iu" else _TIE
    for row in np.ndindex(selected.shape[:-1]):
        scores = selected[row].astype(np.float64)
        margin = tie * np.abs(np.nan_to_num(scores, posinf=0, neginf=0))

        def near(values: Array, scores: Array = scores, margin: Array = margin) -> Array:
            ordered = np.sort(values.astype(np.float64))
            above = np.searchsorted(ordered, scores + margin, "right")
            return above - np.searchsorted(ordered, scores - margin, "left")

        groups[row][1:] = np.cumsum(scores[1:] < (scores - margin)[:-1])
        has_rival = near(candidates[row]) > near(scores)
        if op == _COMBINED:  # It pads with zeros.
            has_rival &= scores != 0
        # Another box would have suppressed others after it.
        is_open[row] = np.logical_or.accumulate(has_rival) if op not in _TOP_KS else has_rival
    return _Selection(groups, is_open)


def _aligned(ours: Array, theirs: Array, selections: Sequence[_Selection]) -> tuple[Array, bool]:
    """B's value with A's choices, and whether any of it is still B's."""
    is_compared = bool(ours.size)
    for groups, is_open in selections:
        start = next((n for n in range(ours.ndim + 1) if _fits(ours.shape, n, groups.shape)), None)
        if start is None or not is_alike(ours, theirs) or not groups.size:
            if is_open.any():
                return ours, False
            continue
        shape, length = theirs.shape, groups.shape[-1]
        a = ours.reshape(groups.size // length, length, -1)
        b = theirs.reshape(a.shape).copy()
        for row, numbers in enumerate(groups.reshape(-1, length)):
            for places in np.split(np.arange(length), np.flatnonzero(np.diff(numbers)) + 1):
                b[row, places] = _in_order_of(a[row, places], b[row, places])
        theirs = np.where(is_open.reshape(-1, length, 1), a, b).reshape(shape)
        is_compared &= not is_open.all()
    return theirs, is_compared


def _fits(shape: Sequence[int], start: int, selected: Sequence[int]) -> bool:
    """Whether a shape is that of a selection, after some ones and before any other axes."""
    return set(shape[:start]) <= {1} and shape[start : start + len(selected)] == selected


def _in_order_of(ours: Array, theirs: Array) -> Array:
    """The rows of `theirs`, each at the place of the nearest row of `ours`."""
    left, order = list(range(len(theirs))), []
    for row in ours:
        is_number = ours.dtype.kind == "f"
        distances = np.abs(theirs[left] - row) if is_number else theirs[left] != row
        order.append(left.pop(int(distances.sum(axis=1).argmin())))
    return theirs[order]
