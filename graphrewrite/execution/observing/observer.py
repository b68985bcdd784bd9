"""A copy of a model that reports the values of tensors anywhere inside it.

A tensor with one value in each run is fetched, as a further result of the calls around it. One in
a branch or a loop gets a probe, which records a value each time that it is computed.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import ops
from graphrewrite.analysis.addresses import Address, Hop
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.planning import probes
from graphrewrite.execution.staging.copies import reopened
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.interprocedural.expose_values import ValueExposer
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.carry_over import restore_captured_state
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime.worker.messages import Array, Rejected, Run, TensorKey
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

Observation: TypeAlias = dict[Address, list[Array]]
"""The values that each tensor took in one call, in order."""


def why_unobservable(address: Address) -> str | None:
    """Why the values of a tensor cannot be read, if they cannot."""
    dtype = address.value.dtype
    if dtype is None or dtype.numpy is None:
        return f"it is a {dtype}, which no array can hold" if dtype else "its dtype is not known"
    for hop in address.path:
        if Call.of(hop.node) is None:
            return f"its function is run by the {hop.node.op} '{hop.node.name}'"
    return None


class Observer:
    """Observes tensors that one entry of a prepared stage computes. The copy goes to `path`."""

    def __init__(
        self, stage: Stage, entry: Entry, addresses: Iterable[Address], path: Path
    ) -> None:
        addresses = list(dict.fromkeys(addresses))
        self._entry = entry
        self._fetched = [address for address in addresses if _has_one_value(address)]
        self._probed = [address for address in addresses if not _has_one_value(address)]
        copy = reopened(stage.model)
        restore_captured_state(copy)
        self._targets = _insert_probes(copy, self._probed)
        routes = [(tuple(hop.node.name for hop in a.path), a.value.name) for a in self._fetched]
        exposed = ValueExposer().expose(copy.graph, routes)
        # A tensor that is fed cannot be fetched itself.
        names = (copy.graph.add("Identity", [value]).outputs[0].name for value in exposed)
        self._fetches = tuple(TensorKey(name, name) for name in names)
        self._reading = probes.finish(copy, DType.STRING)
        self._load = stage.load_copy(copy, path)

    def load(self, worker: Worker, *, earlier_calls: Iterable[Run] = ()) -> None:
        """Loads the copy, and brings its state to where some calls leave it."""
        worker.ask(Host.load, self._load)
        for request in earlier_calls:
            with contextlib.suppress(Rejected):
                worker.ask(Host.run, request)
            worker.ask(Host.run, self._reading)

    def run(self, worker: Worker, inputs: Inputs) -> Observation:
        """Makes one call on the loaded copy."""
        call = self._entry.request(inputs)
        # The entry's own outputs stay, so that the call has its usual effects.
        fetches, targets = self._fetches + call.fetches, self._targets + call.targets
        arrays = worker.ask(Host.run, replace(call, fetches=fetches, targets=targets))
        observation = {a: [array] for a, array in zip(self._fetched, arrays, strict=False)}
        observation |= {address: [] for address in self._probed}
        [keys] = worker.ask(Host.run, self._reading)
        records = (key.split(b":", 2) for key in keys.tolist())
        for _, number, data in sorted(records, key=lambda record: int(record[0])):
            observation[self._probed[int(number)]].append(probes.parse_tensor(data))
        return observation


def _has_one_value(address: Address) -> bool:
    graphs = (address.top_node.graph, *(hop.function for hop in address.path))
    is_plain = not any(hop.part for hop in address.path)
    return is_plain and not any(graph.has_v1_control_flow for graph in graphs)


def _insert_probes(copy: Model, addresses: Sequence[Address]) -> tuple[str, ...]:
    """Returns the nodes of the top graph that a call must run for the probes' sake."""
    graphs: dict[tuple[Hop, ...], Graph] = {(): copy.graph}
    targets = {address.top_node.name: None for address in addresses if address.path}
    for address in addresses:  # All copies are made first, so that none inherits a probe.
        for depth in range(1, len(address.path) + 1):
            if (path := address.path[:depth]) not in graphs:
                graphs[path] = _private_function(graphs[path[:-1]], path[-1])
    for number, address in enumerate(addresses):
        graph = graphs[address.path]
        value = graph.value(address.value.name)
        if value.node.op in ops.ENTERS | ops.NEXT_ITERATIONS:
            value = value.node.inputs[0]  # Nothing may come between these and their Merge.
        uses = value.uses
        probe = _probe(value, number)
        if not isinstance(graph, Function):
            targets[probe.name] = None
        elif graph.has_v1_control_flow:  # The probe may be dead, which a control output may not.
            _wait_for([probe], value, uses)
        else:
            graph.control_outputs = (*graph.control_outputs, probe)
    for path, graph in graphs.items():
        for loop in graph.find(*ops.WHILES, *ops.ENTERS) if addresses else ():
            loop.attrs["parallel_iterations"] = 1  # Steps that overlap would be out of order.
        if isinstance(graph, Function) and path[-1].part == "cond":
            # Nothing waits for the control outputs of a condition, so its result has to.
            [result] = graph.results
            returns = [use for use in result.uses if use[0].op == ops.RESULT]
            _wait_for(graph.control_outputs, result, returns)
    return tuple(targets)


def _private_function(graph: Graph, hop: Hop) -> Function:
    """Gives a call its own copy of a function, so that a probe there sees no other call."""
    ours, theirs = Call.of(graph[hop.node.name]), Call.of(hop.node)
    assert ours and theirs
    index = theirs.functions.index(hop.function)
    function = graph.model.functions.copy(ours.functions[index])
    ours.retarget(index, function)
    return function


def _probe(value: Value, number: int) -> Node:
    """Records `<position among the records>:<number>:<tensor>`."""
    graph = value.node.graph
    # Waiting for this puts a node into the value's TF1 branch and loop.
    start = graph.add("Identity", [value])

    def add(op: str, *inputs: Value, **attrs: Any) -> Value:
        return graph.add(op, inputs, attrs=attrs, control_inputs=[start]).outputs[0]

    table = add("MutableHashTableV2", **probes.table_attrs(DType.STRING))
    position = add("LookupTableSizeV2", table)
    label = add("Const", value=np.array(b":%d:" % number, object))
    key = add("StringJoin", add("AsString", position), label, add("SerializeTensor", value))
    return graph.add("LookupTableInsertV2", [table, key, position])


def _wait_for(nodes: Iterable[Node], value: Value, uses: Iterable[tuple[Node, int]]) -> None:
    delayed = value.node.graph.add("Identity", [value], control_inputs=nodes).outputs[0]
    for reader, index in uses:
        reader.set_input(index, delayed)
