"""Finds the call that shows a difference best, and the first tensor that differs in it."""

import math
from dataclasses import replace
from typing import NamedTuple

from graphrewrite import progress
from graphrewrite.analysis.addresses import Address
from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.observing.observer import why_unobservable
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import Tolerance, compare, is_alike, is_finite
from graphrewrite.runtime.worker.messages import Array, Crashed, Rejected, Stopped
from graphrewrite.verification.locating.first_difference import FirstDifference
from graphrewrite.verification.locating.matching import Suspects, first_wrong_step
from graphrewrite.verification.locating.trace import Trace
from graphrewrite.verification.results import Findings, Outcome
from graphrewrite.verification.verdicts import Comparer

# Two models with the same ops round alike, so a far smaller error than usual is a difference.
_RTOL_OF_SAME_OPS = 2e-6
_MAX_LAST_EQUAL = 4
_SHARE_THAT_MUST_STAY = 0.01  # Of an output's error, while tensors are recorded.


class _NotLocated(Exception):
    pass


class _Sample(NamedTuple):
    """A planned call, one of its outputs, and by how much that differs."""

    step: int
    output: str
    error: float


def locate_difference(comparer: Comparer, b: Stage, findings: Findings) -> None:
    """Adds the first difference to `findings`, or else a note of why there is none."""
    progress.report("Locating the first difference")
    comparer.runner.worker.activity = "locating the first difference"
    labels = {each.name for each in findings.comparisons if each.outcome is Outcome.DIFFERENT}
    try:
        sample = _clearest_call(comparer, b, labels)
        findings.first_difference = _first_difference(comparer, b, sample)
    except (_NotLocated, EditError, ModelError, Rejected, Crashed, Stopped) as error:
        findings.notes.append(f"The difference could not be located: {error}")


def _clearest_call(comparer: Comparer, b: Stage, labels: set[str]) -> _Sample:
    """The step and output with the largest share of wrong elements, on finite inputs if any."""
    runner, ranked = comparer.runner, []
    ours, theirs = (runner.run(stage, stage.plain_load) for stage in (comparer.a, b))
    for quantity, series in ours.values.items():
        index, name = quantity
        if index is None or comparer.a.entries[index].label(name) not in labels:
            continue
        for step in series.keys() & theirs.steps_of(quantity):
            x, y = series[step], theirs.values[quantity][step]
            if error := _error(x, y):
                # One call may seem right by itself, where it took several to set the tolerance.
                wrong = compare([x], [y], comparer.tolerance).wrong_elements
                is_plain = bool(x.size) and all(map(is_finite, runner.steps[step].inputs.values()))
                share = round(wrong / x.size, 1) if is_alike(x, y) else 1.0
                rank = (bool(wrong), is_plain, share, -step if wrong else error)
                ranked.append((rank, _Sample(step, name, error)))
    if not ranked:
        raise _NotLocated("in a Session, no call that both models answer has different outputs")
    return max(ranked)[1]


def _error(x: Array, y: Array) -> float:
    """The largest absolute one; infinite if no number can say how the arrays differ."""
    result = compare([x], [y], Tolerance())
    return result.max_absolute_error or (math.inf if result.mismatch else 0.0)


def _first_difference(comparer: Comparer, stage_b: Stage, sample: _Sample) -> FirstDifference:
    a, b = (Trace(comparer, stage, sample.step, sample.output) for stage in (comparer.a, stage_b))
    error = _error(a.values[a.output][-1], b.values[b.output][-1])
    if error < min(sample.error, 1) * _SHARE_THAT_MUST_STAY:
        raise _NotLocated(
            "it is gone when each op runs on its own, so it comes from Grappler, XLA or a fused "
            "kernel of TensorFlow's"
        )
    tolerance = replace(comparer.tolerance, by_column=False)
    ops_a, ops_b = ([each.value.node.op for each in trace.values] for trace in (a, b))
    if ops_a == ops_b and comparer.tolerance == Tolerance():
        tolerance = replace(tolerance, rtol=_RTOL_OF_SAME_OPS)
    ours, theirs = Suspects(a, b, tolerance), Suspects(b, a, tolerance)
    first, other, wrong_step = _first_pair(ours, theirs, tolerance)
    x, y = a.values[first], b.values[other]
    result, reason = None, f"A computes it {len(x)} times, and B {len(y)} times"
    if wrong_step < min(len(x), len(y)):
        result = compare([x[wrong_step]], [y[wrong_step]], tolerance)
        reason = result.mismatch or "the error is small for its size"
    last_equal = [each.name for each in ours.before(first) if ours.is_equal(each)]
    return FirstDifference(
        tensor=first.name,
        op=first.value.node.op,
        function=first.value.node.graph.name,
        tensor_in_b=other.name,
        op_in_b=other.value.node.op,
        step=wrong_step if max(len(x), len(y)) > 1 else None,
        max_absolute_error=result.max_absolute_error if result else None,
        max_relative_error=result.max_relative_error if result else None,
        reason=reason,
        call=comparer.describe_call(sample.step),
        last_equal=tuple(last_equal[:_MAX_LAST_EQUAL]),
        different_weights=tuple(_different_weights(a, b, first, other, tolerance)),
    )


def _first_pair(
    ours: Suspects, theirs: Suspects, tolerance: Tolerance
) -> tuple[Address, Address, int]:
    """The first suspect that has a counterpart, that one, and the step in which they differ."""
    a, b = ours.trace.values, theirs.trace.values
    first = next(each for each in ours.in_order if ours.counterpart(each, theirs))
    # In a loop, a later tensor may go wrong in an earlier step, and feed the first.
    feeding = ours.before(first)
    pairs = [
        (each, other, first_wrong_step(a[each], b[other], tolerance) or 0)
        for each in ours.in_order
        if each in feeding and (other := ours.counterpart(each, theirs))
    ]
    return min(pairs, key=lambda pair: pair[2] / len(a[pair[0]]))


def _different_weights(
    a: Trace, b: Trace, ours: Address, theirs: Address, tolerance: Tolerance
) -> list[str]:
    """Weights are large, so only those of one node are read, in a run of their own."""
    if ours.value.node.op != theirs.value.node.op:
        return []
    operands = zip(a.flow.sources(ours), b.flow.sources(theirs), strict=False)
    origins = ((a.flow.origin(x), b.flow.origin(y)) for x, y in operands)
    pairs = {
        x: y
        for x, y in origins
        if not (x in a.values or a.operands(x) or why_unobservable(x) or why_unobservable(y))
    }
    if not pairs:
        return []
    in_a, in_b = a.observe(pairs), b.observe(pairs.values())
    return [
        x.name
        for x, y in pairs.items()
        if first_wrong_step(in_a[x][:1], in_b[y][:1], tolerance) is not None
    ]
