"""The part of a model that a run executes, and the ways in which values travel through it."""

import functools
import re
from collections.abc import Iterable, Iterator

from graphrewrite.errors import EditError, UsageError
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import called_functions, is_pure_op
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.op_families import ARGUMENT, RESULT
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.runtime.worker.messages import Array

VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})
ASSIGNMENTS = frozenset({"Assign", "AssignVariableOp"})

_RELAYS = op_families.ENTERS | op_families.EXITS | op_families.NEXT_ITERATIONS | {
    "Identity", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient", "EnsureShape",
    "CheckNumerics", "PlaceholderWithDefault", *op_families.SWITCHES,
}  # fmt: skip
_RANDOM = re.compile(
    r"(?!Stateless).*(Random|Multinomial|TruncatedNormal|Sampler|Timestamp|Fractional|Shuffle).*"
    r"|Rng.*|Stateful(Standard|Uniform).*|SampleDistortedBoundingBox.*"
)
# Not pure in the eyes of a pass, yet they leave nothing behind for the next call to see.
_FORGETFUL = re.compile(
    r"Placeholder.*|Read.*Variable.*|VarIsInitializedOp|IsVariableInitialized|VariableShape"
    r"|ResourceGather.*|HashTable.*|LookupTable(Find|Size).*|TensorArray.*|Assert|Print.*"
    r"|DeviceIndex|Empty|FakeParam|NoOp|DisableCopyOnRead"
)


class Scope:
    """The nodes that running `roots` needs, with all nodes of the functions that they call."""

    def __init__(
        self,
        model: Model,
        roots: Iterable[Node],
        *,
        fed: Iterable[Value] = (),
        functions: Iterable[Function] = (),
    ) -> None:
        self.model = model
        self.fed = frozenset(fed)
        self._callers: dict[Function, list[Node]] = {function: [] for function in functions}
        bodies = [node for function in self._callers for node in function.nodes]
        self.nodes = ancestors([*roots, *bodies], self._needs)

    @classmethod
    def of(cls, model: Model, entries: Iterable[Entry], *more_roots: Node) -> "Scope":
        graph, roots, fed = model.graph, list(more_roots), []
        for entry in entries:
            inputs = [value_of(model, port.address.tensor) for port in entry.inputs.values()]
            outputs = [value_of(model, port.address.tensor) for port in entry.outputs.values()]
            roots += [value.node for value in outputs if value and value not in inputs]
            roots += [graph[name] for name in entry.targets]
            fed.append({value for value in inputs if value and not has_default(value)})
        # What only some entries feed, the others compute.
        return cls(model, roots, fed=set.intersection(*fed) if fed else ())

    def _needs(self, node: Node) -> Iterator[Node]:
        yield from (value.node for value in node.inputs if value not in self.fed)
        yield from node.control_inputs
        for name in dict.fromkeys(called_functions(node)):
            if function := self.model.functions.get(name):
                if function not in self._callers:
                    yield from function.nodes
                self._callers.setdefault(function, []).append(node)

    @property
    def functions(self) -> list[Function]:
        return list(self._callers)

    @property
    def top_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.graph is self.model.graph]

    def find(self, *op_names: str) -> list[Node]:
        return [node for node in self.nodes if node.op in op_names]

    @functools.cached_property
    def is_random(self) -> bool:
        return any(_RANDOM.fullmatch(op) for op in {node.op for node in self.nodes})

    @functools.cached_property
    def has_state(self) -> bool:
        """Whether a call may differ from the one before it."""
        return self.is_random or any(map(_remembers, self.nodes))

    @functools.cached_property
    def updated_variables(self) -> list[Node]:
        return [
            node
            for node in self.top_nodes
            if node.op in VARIABLES
            if any(_remembers(reader) for reader, _ in self.readers(node.outputs[0]))
        ]

    def readers(self, value: Value) -> Iterator[tuple[Node, int]]:
        """Each node that does something with the value, behind Identity nodes, calls and loops."""
        seen, pending = {value}, [value]
        while pending:
            for node, index in pending.pop().uses:
                if node.op != RESULT and node not in self.nodes:
                    continue
                onward = self._onward(node, index)
                if onward is None:
                    yield node, index
                else:
                    pending += [each for each in onward if each not in seen]
                    seen.update(onward)

    def _onward(self, node: Node, index: int) -> list[Value] | None:
        if (node.op in _RELAYS and index == 0) or node.op in op_families.MERGES:
            return list(node.outputs if node.op in op_families.SWITCHES else node.outputs[:1])
        if node.op == "IdentityN":
            return list(node.outputs[index : index + 1])
        if node.op == RESULT and isinstance(node.graph, Function):
            position = node.attrs["index"]
            calls = [call for call in self._calls(node.graph) if node.graph in _returning(call)]
            return [v for call in calls for v in call.node.outputs[position : position + 1]]
        if (call := Call.of(node)) and (position := index - call.first_operand) >= 0:
            return [v for f in call.functions for v in f.arguments[position : position + 1]]
        return None

    def origins(self, value: Value) -> list[Value]:
        """Where the value comes from, before Identity nodes, calls and loops hand it on."""
        return [each for each in self.lineage(value) if self.is_origin(each)]

    def is_origin(self, value: Value) -> bool:
        return not self._backward(value)

    def lineage(self, value: Value) -> list[Value]:
        """The value under each of its names, back to its origins."""
        found = {value: None}
        pending = [value]
        while pending:
            earlier = [each for each in self._backward(pending.pop()) if each not in found]
            found.update(dict.fromkeys(earlier))
            pending += earlier
        return list(found)

    def _backward(self, value: Value) -> list[Value]:
        node, index = value.node, value.index
        if value in self.fed or node.op == "PlaceholderWithDefault":
            return []
        if node.op in _RELAYS:
            return list(node.inputs[:1])
        if node.op in op_families.MERGES:
            return list(node.inputs) if index == 0 else []
        if node.op == "IdentityN":
            return list(node.inputs[index : index + 1])
        if node.op == ARGUMENT and isinstance(node.graph, Function):
            index, calls = node.attrs["index"], self._calls(node.graph)
            if len(calls) < len(self._callers.get(node.graph, ())):
                return []  # A caller of some other kind passes who knows what.
            passed = [v for call in calls for v in call.operands[index : index + 1]]
            bodies = [call.functions[1] for call in calls if call.kind is CallKind.WHILE]
            return passed + [v for body in bodies for v in body.results[index : index + 1]]
        if call := Call.of(node):
            return [v for f in _returning(call) for v in f.results[index : index + 1]]
        return []

    def _calls(self, function: Function) -> list[Call]:
        return [call for node in self._callers.get(function, ()) if (call := Call.of(node))]

    def constant(self, value: Value) -> Array | None:
        """The value, if it can only come from one Const."""
        match self.origins(value):
            case [origin] if origin not in self.fed:
                return stored_value(origin.node)
        return None


def stored_value(node: Node) -> Array | None:
    tensor = node.attrs.get("value") if node.op == "Const" else None
    try:
        return tensor.numpy() if isinstance(tensor, Tensor) else None
    except EditError:  # A malformed constant is for TensorFlow to complain about.
        return None


def value_of(model: Model, tensor: str) -> Value | None:
    """The tensor that an interface names, unless the name dangles."""
    try:
        return model.graph.value(tensor) if tensor else None
    except UsageError:
        return None


def has_default(value: Value) -> bool:
    return value.node.op == "PlaceholderWithDefault"


def _returning(call: Call) -> list[Function]:
    return call.functions[1:] if call.kind is CallKind.WHILE else call.functions


def _remembers(node: Node) -> bool:
    return not (
        is_pure_op(node)
        or node.op in VARIABLES
        or node.op in _RELAYS
        or node.op in op_families.V1_CONTROL_FLOW
        or node.op == ARGUMENT
        or _FORGETFUL.fullmatch(node.op)
        or Call.of(node)
    )


def describe(node: Node) -> str:
    return f"{node.name!r} in {node.graph.name!r}" if node.graph.name else repr(node.name)
