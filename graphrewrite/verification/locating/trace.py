"""What one model computes in one call."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis.addresses import Address
from graphrewrite.execution.observing.observer import Observation, Observer
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.execution.tolerance import is_inexact
from graphrewrite.execution.walks import reachable
from graphrewrite.runtime.worker.messages import Array
from graphrewrite.verification.locating.dataflow import Dataflow
from graphrewrite.verification.verdicts import Comparer


class Trace:
    """`values` holds the activations of one planned call, producers first, and one output."""

    def __init__(self, comparer: Comparer, stage: Stage, step: int, output: str) -> None:
        self._comparer, self._stage, self._step = comparer, stage, step
        self._entry = stage.entries[comparer.runner.steps[step].entry]
        self.flow = Dataflow(stage.model, self._entry)
        self.output = self.flow.origin(self.flow.outputs[output])
        in_order = [*self.flow.activations, self.output]
        observed = self.observe(in_order)
        self.values = {address: observed[address] for address in in_order if observed[address]}
        self.magnitudes = {address: magnitude_of(series) for address, series in self.values.items()}
        self.by_size: dict[int, list[Address]] = defaultdict(list)
        for address, series in self.values.items():
            self.by_size[sum(array.size for array in series)].append(address)

    def observe(self, addresses: Iterable[Address]) -> Observation:
        """Makes the call once more, for other tensors."""
        stage, runner = self._stage, self._comparer.runner
        path = self._comparer.scratch / f"observed_{stage.name}"
        observer = Observer(stage, self._entry, addresses, path)
        steps = range(self._step) if stage.serving.has_state else ()
        earlier = (runner.steps[step] for step in steps if step not in runner.lost)
        requests = (stage.entries[call.entry].request(call.inputs) for call in earlier)
        observer.load(runner.worker, earlier_calls=requests)
        return observer.run(runner.worker, runner.steps[self._step].inputs)

    def operands(self, address: Address) -> list[Address]:
        """The nearest activations that a tensor is computed from."""

        def step(each: Address) -> list[Address]:
            is_shape = each.value.node.op in ops.SHAPE_ONLY_READERS
            return [] if each in self.values or is_shape else self.flow.sources(each)

        return [each for each in reachable(self.flow.sources(address), step) if each in self.values]


def magnitude_of(series: Sequence[Array]) -> float:
    """The sum of the sizes of the finite floats, which no change of layout moves."""
    sizes = (np.abs(array[np.isfinite(array)]) for array in series if is_inexact(array))
    return sum(float(each.astype(np.float64).sum()) for each in sizes)
