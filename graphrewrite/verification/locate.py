"""Finds the first inner tensor that differs between two models.

A right rewrite renames tensors, and changes or drops those inside a layer that it fuses. So tensors
are first matched by value: the suspects are those from which a wrong output is computed without
passing through a tensor that both models have. The first suspect with a counterpart is reported.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphrewrite import progress
from graphrewrite.analysis.addresses import Address
from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.observing.observer import Observation, Observer, why_unobservable
from graphrewrite.execution.staging.stage import PLAIN_LOADERS, Stage
from graphrewrite.execution.tolerance import Tolerance, compare, is_alike, is_inexact, widen
from graphrewrite.ir.types import op_families
from graphrewrite.runtime.worker.messages import Array, Crashed, Rejected, Stopped
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.verification.dataflow import Dataflow, reachable
from graphrewrite.verification.first_difference import FirstDifference
from graphrewrite.verification.results import Findings, Outcome
from graphrewrite.verification.verdicts import Comparer

# Two models with the same ops round alike, so a far smaller error than usual is a difference.
_RTOL_OF_SAME_OPS = 2e-6
_SAMPLE_SIZE = 64
_MAX_LAST_EQUAL = 4


class _NotLocated(Exception):
    pass


def locate_difference(comparer: Comparer, b: Stage, findings: Findings) -> None:
    """Adds the first difference to `findings`, or else a note of why there is none."""
    progress.report("Locating the first difference")
    comparer.runner.worker.activity = "locating the first difference"
    labels = {each.name for each in findings.comparisons if each.outcome is Outcome.DIFFERENT}
    try:
        step, output = _clearest_call(comparer, b, labels)
        findings.first_difference = _first_difference(comparer, b, step, output)
    except (_NotLocated, EditError, ModelError, Rejected, Crashed, Stopped) as error:
        findings.notes.append(f"The difference could not be located: {error}")


def _clearest_call(comparer: Comparer, b: Stage, labels: set[str]) -> tuple[int, str]:
    """The step and output with the largest share of wrong elements, on finite inputs if any."""
    steps, ranked = comparer.runner.steps, []
    ours, theirs = (dict(_answers(comparer, stage)) for stage in (comparer.a, b))
    for step in sorted(ours.keys() & theirs.keys()):
        entry, inputs = comparer.a.entries[steps[step].entry], steps[step].inputs
        is_finite = all(np.isfinite(widen(x)).all() for x in inputs.values() if is_inexact(x))
        for name, x, y in zip(entry.outputs, ours[step], theirs[step], strict=True):
            wrong = compare([x], [y], comparer.tolerance).wrong_elements
            if wrong and entry.label(name) in labels:
                share = wrong / x.size if is_alike(x, y) else 1.0
                ranked.append((is_finite, bool(x.size), round(share, 1), -step, name))
    if not ranked:
        raise _NotLocated("in a Session, no call that both models answer has different outputs")
    *_, step, name = max(ranked)
    return -step, name


def _answers(comparer: Comparer, stage: Stage) -> Iterator[tuple[int, list[Array]]]:
    worker = comparer.runner.worker
    worker.ask(Host.load, stage.load(PLAIN_LOADERS[stage.model.kind], soft_placement=True))
    for step, call in enumerate(comparer.runner.steps):
        with contextlib.suppress(Rejected):
            yield step, worker.ask(Host.run, stage.entries[call.entry].request(call.inputs))


class _Trace:
    """What one model computes in one call, on the way to one output."""

    def __init__(self, comparer: Comparer, stage: Stage, step: int, output: str) -> None:
        self._comparer, self._stage, self._step = comparer, stage, step
        self._entry = stage.entries[comparer.runner.steps[step].entry]
        self.flow = Dataflow(stage.model, self._entry)
        self.output = self.flow.origin(self.flow.outputs[output])
        in_order = [*self.flow.activations, self.output]
        observed = self.observe(in_order)
        self.values = {address: observed[address] for address in in_order if observed[address]}
        self.by_name = {address.name: address for address in self.flow.addresses}
        self.by_size: dict[int, list[Address]] = defaultdict(list)
        for address, series in self.values.items():
            self.by_size[sum(array.size for array in series)].append(address)

    def observe(self, addresses: Iterable[Address]) -> Observation:
        stage, runner = self._stage, self._comparer.runner
        path = self._comparer.scratch / f"observed_{stage.name}"
        observer = Observer(stage, self._entry, addresses, path)
        earlier = runner.steps[: self._step] if stage.serving.has_state else ()
        requests = (stage.entries[call.entry].request(call.inputs) for call in earlier)
        observer.load(runner.worker, earlier_calls=requests)
        return observer.run(runner.worker, runner.steps[self._step].inputs)

    def operands(self, address: Address) -> list[Address]:
        """The nearest observed tensors that one is computed from."""

        def step(each: Address) -> list[Address]:
            is_shape = each.value.node.op in op_families.SHAPE_ONLY_READERS
            return [] if each in self.values or is_shape else self.flow.sources(each)

        return [each for each in reachable(self.flow.sources(address), step) if each in self.values]


class _Suspects:
    """The tensors of one model that lead to its wrong output, and that the other model lacks."""

    def __init__(self, ours: _Trace, theirs: _Trace, tolerance: Tolerance) -> None:
        self._ours, self._theirs, self._tolerance = ours, theirs, tolerance
        self.is_equal = functools.cache(self._is_equal)
        found = self.before(ours.output)
        self.in_order = [each for each in ours.values if each in found and not self.is_equal(each)]

    def before(self, address: Address) -> Collection[Address]:
        """A tensor and those that it is computed from, back to the nearest equal ones."""
        return reachable([address], lambda a: () if self.is_equal(a) else self._ours.operands(a))

    def is_first(self, address: Address) -> bool:
        """Whether all that a tensor is computed from is equal."""
        return all(map(self.is_equal, self._ours.operands(address)))

    def namesake(self, address: Address) -> Address | None:
        """The other model's tensor of the same name. Inlining keeps an address as the name."""
        theirs = self._theirs
        named = theirs.by_name.get(address.name)
        return origin if named and (origin := theirs.flow.origin(named)) in theirs.values else None

    def _is_equal(self, address: Address) -> bool:
        ours, theirs = self._ours, self._theirs
        if address == ours.output:
            return False
        series, namesake = ours.values[address], self.namesake(address)
        if namesake and _first_wrong_step(series, theirs.values[namesake], self._tolerance) is None:
            return True
        elements = _flat(series)
        if namesake and not (is_inexact(elements) and (elements != elements[:1]).any()):
            return False  # Masks, labels and zeros are equal to other tensors by chance.
        for other in map(theirs.values.__getitem__, theirs.by_size[elements.size]):
            # Without a namesake it may have been reshaped, or taken out of its loop.
            is_comparable = not namesake or is_alike(series[0], other[0])
            if is_comparable and _agree(elements, _flat(other), self._tolerance):
                return True
        return False


def _first_difference(
    comparer: Comparer, stage_b: Stage, step: int, output: str
) -> FirstDifference:
    a, b = (_Trace(comparer, stage, step, output) for stage in (comparer.a, stage_b))
    if _first_wrong_step(a.values[a.output], b.values[b.output], comparer.tolerance) is None:
        raise _NotLocated(
            "it is gone when each op runs on its own, so it comes from Grappler, XLA or a fused "
            "kernel of TensorFlow's"
        )
    tolerance = replace(comparer.tolerance, by_column=False)
    ops_a, ops_b = ([each.value.node.op for each in trace.values] for trace in (a, b))
    if ops_a == ops_b and comparer.tolerance == Tolerance():
        tolerance = replace(tolerance, rtol=_RTOL_OF_SAME_OPS)
    ours, theirs = _Suspects(a, b, tolerance), _Suspects(b, a, tolerance)
    pairs = dict(_counterparts(a, b, ours, theirs))
    steps = {
        each: _first_wrong_step(a.values[each], b.values[other], tolerance) or 0
        for each, other in pairs.items()
    }
    # In a loop, a later tensor may go wrong in an earlier step, and feed the first.
    feeding = ours.before(next(iter(pairs)))
    first = min((e for e in pairs if e in feeding), key=lambda e: steps[e] / len(a.values[e]))
    other, wrong_step = pairs[first], steps[first]
    x, y = a.values[first], b.values[other]
    result, reason = None, f"A computes it {len(x)} times, and B {len(y)} times"
    if wrong_step < min(len(x), len(y)):
        result = compare([x[wrong_step]], [y[wrong_step]], replace(tolerance, by_column=True))
        reason = result.mismatch or "it is the output"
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
        call=comparer.describe_call(step),
        last_equal=tuple(last_equal[:_MAX_LAST_EQUAL]),
        different_weights=tuple(_different_weights(a, b, first, other, tolerance)),
    )


def _counterparts(
    a: _Trace, b: _Trace, ours: _Suspects, theirs: _Suspects
) -> Iterator[tuple[Address, Address]]:
    """Pairs suspects by name, or else as the same op on equal operands. The outputs always pair."""
    starts = [each for each in theirs.in_order if theirs.is_first(each)]
    for address in ours.in_order:
        namesake = ours.namesake(address)
        if address == a.output:
            yield address, b.output
        elif namesake and not theirs.is_equal(namesake):
            yield address, namesake
        elif ours.is_first(address):
            for other in starts:
                is_same_op = address.value.node.op == other.value.node.op
                if is_same_op and is_alike(a.values[address][0], b.values[other][0]):
                    yield address, other
                    break


def _different_weights(
    a: _Trace, b: _Trace, ours: Address, theirs: Address, tolerance: Tolerance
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
        if _first_wrong_step(in_a[x][:1], in_b[y][:1], tolerance) is not None
    ]


def _first_wrong_step(
    ours: Sequence[Array], theirs: Sequence[Array], tolerance: Tolerance
) -> int | None:
    for step, (x, y) in enumerate(zip(ours, theirs, strict=False)):
        if not _agree(x, y, tolerance):
            return step
    return None if len(ours) == len(theirs) else min(len(ours), len(theirs))


def _agree(x: Array, y: Array, tolerance: Tolerance) -> bool:
    if not is_alike(x, y):
        return False
    if np.array_equal(x, y):
        return True
    # Most pairs are unrelated, which a few elements show.
    sample = np.linspace(0, x.size - 1, min(x.size, _SAMPLE_SIZE), dtype=int)
    if is_inexact(x) and tolerance.atol is None:
        p, q = (np.nan_to_num(widen(each.flat[sample]), posinf=0, neginf=0) for each in (x, y))
        if np.abs(p - q).max() > np.abs(p).max() / 2 > 0:
            return False
    return compare([x], [y], tolerance).mismatch is None


def _flat(series: Sequence[Array]) -> Array:
    return series[0].ravel() if len(series) == 1 else np.concatenate(series, axis=None)
