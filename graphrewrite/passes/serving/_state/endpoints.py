"""Turns one variable into an input and an output of the endpoints that use it."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Mapping, Sequence, Set

from graphrewrite import Declined, Model, Node, UsageError, Value, ancestors
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.saved_model.endpoint_io import parameter_name
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.saved_model.savers import saver_of
from graphrewrite.ir.saved_model.training_state import add_snapshot, init_entries
from graphrewrite.passes.serving._endpoints import nodes_run_by, update_endpoint
from graphrewrite.passes.serving._state.accesses import Accesses, Order
from graphrewrite.passes.serving._state.values import StateValues
from graphrewrite.runtime import schema


class ExposedVariable:
    """How the endpoints use one variable. Making it changes nothing."""

    def __init__(self, model: Model, name: str, handles: Sequence[Node]) -> None:
        self._model, self._name, self._handles = model, name, handles
        self.orders: dict[Endpoint, Order] = {}
        self._previous: dict[Node, Node | None] = {}
        try:
            self._analyze({endpoint: nodes_run_by(endpoint) for endpoint in endpoints_of(model)})
        except Declined as reason:
            raise UsageError(
                f"The variable '{name}' cannot be exposed: {reason}. To leave it as it is, list "
                "the others in `variables`."
            ) from None

    @property
    def is_written(self) -> bool:
        return bool(self._accesses.writes)

    def _analyze(self, runs: Mapping[Endpoint, Set[Node]]) -> None:
        for handle in self._handles:
            if handle.graph is not self._model.graph:
                raise Declined(f"the function '{handle.graph.name}' makes its own handle to it")
            if handle.can_be_fed:
                raise Declined(f"'{handle.name}' is an input")
        roots = [handle.outputs[0] for handle in self._handles]
        self._accesses = accesses = Accesses(roots, set().union(*runs.values()))
        saver = saver_of(self._model)
        loading = ancestors([*self._model.initializers, *([saver.restore] if saver else [])])
        for node in (node for node in accesses.slots if node in loading):
            raise Declined(f"'{node.name}' also runs while the model is loaded")
        for endpoint, run in runs.items():
            fetched = endpoint.top.output_values
            order = accesses.order(run, fetched)
            for key, tensor in endpoint.top.outputs.items():
                is_value = accesses.is_ref and tensor.is_dense
                if not is_value and any(value in accesses.handles for value in tensor.values):
                    raise Declined(f"the output '{key}' of {endpoint} holds the variable itself")
            for node, write in order.previous.items():
                if self._previous.setdefault(node, write) is not write:
                    raise Declined(f"'{node.name}' follows different writes in two signatures")
            if order.previous or any(value in accesses.handles for value in fetched):
                self.orders[endpoint] = order

    def expose(self, *, taken: Collection[str]) -> str:
        """Makes the edit, and returns the key of the input."""
        graph, variable, key = self._model.graph, self._handles[0], self._free_key(taken)
        if variable.name == key and not variable.is_pinned and self._is_bare:
            variable.name = variable.graph.unique_name(f"{key}/variable")
        attrs = {"dtype": variable.attrs["dtype"], "shape": variable.attrs["shape"]}
        (given,) = graph.add("Placeholder", name=key, attrs=attrs).outputs
        self._spare_snapshots()
        state = StateValues(self._accesses, given)
        state.rewrite(self._previous)
        for endpoint, order in self.orders.items():
            last, outputs = state.after[order.last], dict[str, Value]()
            for name, tensor in endpoint.top.outputs.items():
                # A fetched reference shows the value at the end of the run.
                if (old := tensor.values[0]) in self._accesses.handles and (
                    endpoint.key or old.node is not order.last
                ):
                    outputs[name] = state.named(state.in_place_of(old, last), f"{key}/fetched")
            if order.last:
                outputs[f"new_{key}"] = state.named(last, f"new_{key}")
            update_endpoint(self._model, endpoint.key, inputs={key: given}, outputs=outputs)
        state.remove_handles()
        for endpoint in endpoints_of(self._model):
            run = nodes_run_by(endpoint)
            for node in (n for handle in self._handles for n in handle.colocated_nodes if n in run):
                node.colocated_with = [n for n in node.colocated_with if n not in self._handles]
        return key

    def _spare_snapshots(self) -> None:
        """The read that a collection names has to stay one for Python, so it gets a new read."""
        model = self._model
        shared = {
            (entry.collection, entry.state.outputs[0].name): entry.state
            for entry in init_entries(model)
            if entry.state in self._handles and entry.state.op == "VarHandleOp"
            if any(v.source.node in self._accesses.slots for v in entry.nodes[-1].outputs)
        }
        if not shared:
            return
        reads = {handle: add_snapshot(handle) for handle in dict.fromkeys(shared.values())}
        with editing_metadata(model) as meta:
            for (collection, name), handle in shared.items():
                payloads = meta.collection_def[collection].bytes_list.value
                for index, entry in enumerate(map(schema.VariableDef.FromString, payloads)):
                    if entry.variable_name == name:
                        entry.snapshot_name = reads[handle].outputs[0].name
                        payloads[index] = entry.SerializeToString()

    @property
    def _is_bare(self) -> bool:
        """Whether keys are the names of nodes."""
        return any(endpoint.key is None for endpoint in self.orders)

    def _free_key(self, taken: Collection[str]) -> str:
        inputs = {parameter_name(key) for e in self.orders for key in e.top.inputs} | {"self"}
        outputs = {key for endpoint in self.orders for key in endpoint.top.outputs}
        if self._is_bare:
            graph, variable = self._model.graph, self._handles[0]
            inputs |= {node.name for node in graph if node is not variable or node.is_pinned}
            outputs |= {node.name for node in graph}
        key = parameter_name(self._name)
        while key in inputs or key in taken or f"new_{key}" in outputs or keyword.iskeyword(key):
            key += "_state"
        return key
