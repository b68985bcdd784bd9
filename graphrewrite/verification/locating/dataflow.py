"""The tensors that an entry's outputs are computed from, with each call path on its own."""

import functools
import math
from collections import defaultdict

from graphrewrite import ops
from graphrewrite.analysis.addresses import Address, Addresses, Hop
from graphrewrite.execution.observing.observer import why_unobservable
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.walks import reachable
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model

_FORWARDERS = ops.PASS_THROUGH | ops.V1_ROUTERS | {"IdentityN", ops.ARGUMENT}
# They forward one of several inputs, or return the flow value that orders a TensorArray's ops.
_NOT_COMPUTING = ops.V1_CONTROL_FLOW | {
    ops.ARGUMENT,
    *(f"TensorArray{op}{v}" for op in ("", "Write", "Scatter", "Split") for v in ("V2", "V3")),
}


class Dataflow:
    """A graph of addresses, whose edges go in and out of calls, branches and loops.

    Unlike `forwarded_from`, it keeps the calls of one function apart.
    """

    def __init__(self, model: Model, entry: Entry) -> None:
        paths = {address.path for address in Addresses(model) if address.path}
        self._hops = {(path[:-1], path[-1].node, path[-1].function): path[-1] for path in paths}
        self._positions: dict[Graph, dict[Node, int]] = {}
        inputs, self.outputs = (
            {key: Address((), model.graph.value(port.address.tensor)) for key, port in side.items()}
            for side in (entry.inputs, entry.outputs)
        )
        self._fed = set(inputs.values())
        self.addresses = reachable(self.outputs.values(), self.sources)

    @functools.cached_property
    def activations(self) -> list[Address]:
        """The observable tensors that are computed from the elements of the inputs, in order."""
        readers = defaultdict(list)
        for address in self.addresses:
            if address.value.node.op not in ops.SHAPE_ONLY_READERS:
                for source in self.sources(address):
                    readers[source].append(address)
        # Without inputs, it is the variables that vary.
        variables = (each for each in self.addresses if each.value.node.op in ops.VARIABLES)
        varying = reachable(self._fed or variables, readers.__getitem__)
        computed = (each for each in self.addresses if each in varying and self._is_computed(each))
        return sorted(computed, key=self._order)

    def origin(self, address: Address) -> Address:
        """Where a tensor is computed, before Identity nodes and plain calls pass it on."""
        seen = set()
        while address not in seen and self._is_forwarded(address):
            seen.add(address)
            [address] = self.sources(address)
        return address

    def sources(self, address: Address) -> list[Address]:
        """The tensors that one is directly computed from."""
        path, node, index = address.path, address.value.node, address.value.index
        if address in self._fed:
            return []
        if node.op == ops.ARGUMENT:
            call, index = Call.of(path[-1].node), node.attrs["index"]
            assert call is not None
            passed = [Address(path[:-1], call.operands[index])]
            is_loop = call.kind is CallKind.WHILE
            return passed + self._results(path[:-1], call, index) if is_loop else passed
        if call := self._entered(address):
            # A loop may take no step, and the selector of a conditional chooses the result.
            is_loop = call.kind is CallKind.WHILE
            deciding = [node.inputs[index]] if is_loop else node.inputs[: call.first_operand]
            return self._results(path, call, index) + [Address(path, v) for v in deciding]
        inputs = node.inputs[index : index + 1] if node.op == "IdentityN" else node.inputs
        return [Address(path, value) for value in inputs]

    def _entered(self, address: Address) -> Call | None:
        """The call that gives a tensor, unless it is recursive or has too many call paths."""
        node = address.value.node
        call = Call.of(node)
        functions = (function for function in call.functions if function.node_count) if call else ()
        return call if all((address.path, node, f) in self._hops for f in functions) else None

    def _results(self, path: tuple[Hop, ...], call: Call, index: int) -> list[Address]:
        results = []
        for function in call.functions[call.kind is CallKind.WHILE :]:
            result = function.results[index]
            if hop := self._hops.get((path, call.node, function)):
                results.append(Address((*path, hop), result))
            else:  # It has no nodes, and returns an argument.
                results.append(Address(path, call.operands[result.node.attrs["index"]]))
        return results

    def _is_forwarded(self, address: Address) -> bool:
        may_forward = address.value.node.op in _FORWARDERS or self._entered(address) is not None
        return may_forward and len(self.sources(address)) == 1

    def _is_computed(self, address: Address) -> bool:
        is_idle = address.value.node.op in _NOT_COMPUTING
        return not (is_idle or self._is_forwarded(address) or why_unobservable(address))

    def _order(self, address: Address) -> tuple[float, ...]:
        """Producers first. The outputs of a call come after all that is inside it."""
        nodes = (*(hop.node for hop in address.path), address.value.node)
        for graph in (node.graph for node in nodes if node.graph not in self._positions):
            self._positions[graph] = {node: i for i, node in enumerate(graph.sorted())}
        return *(self._positions[node.graph].get(node, -1) for node in nodes), math.inf
