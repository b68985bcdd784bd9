"""The nodes that a run executes, and where their values come from and go to."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from graphrewrite import ops
from graphrewrite.analysis.deadness import Deadness
from graphrewrite.errors import EditError, UsageError
from graphrewrite.execution.staging.interface import Entry, RankedDims, narrowed
from graphrewrite.execution.walks import reachable
from graphrewrite.ir.core.calls import Call, CallKind
from graphrewrite.ir.core.forwarding import forwarded_from, forwarded_to
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import called_functions, is_pure_op
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ops import ARGUMENT, RESULT, VARIABLES
from graphrewrite.runtime.worker.messages import Array

# They return input 0 too, but check it, so that a rewrite may not look through them.
_CHECKS = frozenset({"EnsureShape", "CheckNumerics"})
_RANDOM = re.compile(
    r"(?!Stateless).*(Random|Multinomial|TruncatedNormal|Sampler|Timestamp|Fractional|Shuffle).*"
    r"|Rng.*|Stateful(Standard|Uniform).*|SampleDistortedBoundingBox.*"
)
# Stateful or fed ops that change no state which a later call could read.
_STATE_PRESERVING = re.compile(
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
        self._entry_points = set(self._callers)
        self._dead: dict[Graph, Collection[Node]] = {}
        bodies = [node for function in self._callers for node in function.nodes]
        self.nodes = ancestors([*roots, *bodies], self._needs)

    @classmethod
    def of(cls, model: Model, entries: Iterable[Entry], *more_roots: Node) -> "Scope":
        """What calling these entries runs."""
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
        """The functions that it calls."""
        return list(self._callers)

    @property
    def top_nodes(self) -> list[Node]:
        """Its nodes in the top graph."""
        return [node for node in self.nodes if node.graph is self.model.graph]

    def find(self, *op_names: str) -> list[Node]:
        """Its nodes with any of these ops."""
        return [node for node in self.nodes if node.op in op_names]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether it draws random numbers or reads the clock."""
        return any(_RANDOM.fullmatch(op) for op in {node.op for node in self.nodes})

    @functools.cached_property
    def has_loops(self) -> bool:
        """Whether a call could go on for ever."""
        return bool(self.find("LoopCond", *ops.WHILES))

    @functools.cached_property
    def has_state(self) -> bool:
        """Whether a call may differ from the one before it."""
        return self.is_random or any(map(_changes_state, self.nodes))

    @functools.cached_property
    def updated_variables(self) -> list[Node]:
        """The variables that it may write."""
        return [
            node
            for node in self.top_nodes
            if node.op in VARIABLES
            if any(_changes_state(reader) for reader, _ in self.readers(node.outputs[0]))
        ]

    def can_run(self, node: Node) -> bool:
        """False if each way to one of the nodes leads through a branch that is never taken."""

        def callers(callee: Node) -> list[Node]:
            if not isinstance(function := callee.graph, Function) or self._is_dead(callee):
                return []
            return [each for each in self._callers[function] if _may_call(each, function)]

        starts = {self.model.graph, *self._entry_points}
        return any(n.graph in starts and not self._is_dead(n) for n in reachable([node], callers))

    def _is_dead(self, node: Node) -> bool:
        if (graph := node.graph) not in self._dead:
            self._dead[graph] = Deadness(graph).dead if graph.has_v1_control_flow else ()
        return node in self._dead[graph]

    def readers(self, value: Value) -> Iterator[tuple[Node, int]]:
        """Each node that does something with the value, behind Identity nodes, calls and loops."""

        def uses(each: Value) -> Iterator[tuple[Node, int]]:
            return (use for use in each.uses if use[0] in self.nodes or use[0].op == RESULT)

        held = reachable([value], lambda v: (w for use in uses(v) for w in _handed_to(*use) or ()))
        return (use for each in held for use in uses(each) if _handed_to(*use) is None)

    def origins(self, value: Value) -> list[Value]:
        """Where the value comes from, before Identity nodes, calls and loops hand it on."""
        return [each for each in self.aliases(value) if self.is_origin(each)]

    def is_origin(self, value: Value) -> bool:
        """Whether a value is computed or fed here, and not merely forwarded."""
        return not self._forwarded_from(value)

    def aliases(self, value: Value) -> list[Value]:
        """The value and all that are forwarded to it, back to its origins."""
        return list(reachable([value], self._forwarded_from))

    def _forwarded_from(self, value: Value) -> list[Value]:
        node = value.node
        if value in self.fed:
            return []
        if node.op != ARGUMENT or not isinstance(node.graph, Function):
            return list(node.inputs[:1]) if node.op in _CHECKS else forwarded_from(value)
        # Only the calls in this scope count, not those that save or train.
        index, calls = node.attrs["index"], list(map(Call.of, self._callers.get(node.graph, ())))
        passed: list[Value] = []
        for call in calls:
            if call is None:  # A caller such as a dataset op passes values that are not visible.
                return []
            passed += call.operands[index : index + 1]
            if call.kind is CallKind.WHILE:
                passed += call.functions[1].results[index : index + 1]
        return passed

    def static_dims(self, value: Value) -> RankedDims:
        """The recorded shape of a value or of the weights behind it, or else a LookupError."""
        dims = None
        for alias in self.aliases(value):
            node = alias.node
            if node.op in ("ReadVariableOp", "Cast", "Dequantize"):
                dims = narrowed(dims, self.static_dims(node.inputs[0]))
            elif node.op == "ExpandDims" and alias.shape.rank is None:  # As `conv1d` does.
                dims = narrowed(dims, self._expanded_dims(node))
            elif node.op in VARIABLES:
                dims = narrowed(dims, node.attrs["shape"].dims)
            elif alias.dtype is not DType.RESOURCE:
                dims = narrowed(dims, alias.shape.dims)
        if dims is None:
            raise LookupError(value.name)
        return dims

    def _expanded_dims(self, node: Node) -> RankedDims | None:
        dims, axis = self.static_dims(node.inputs[0]), self.constant(node.inputs[1])
        if axis is None:
            return None
        position = axis.item() % (len(dims) + 1)
        return *dims[:position], 1, *dims[position:]

    def gathered_size(self, gather: Node) -> int | None:
        """The size of the axis that a Gather, GatherV2 or ResourceGather indexes."""
        axis = gather.attrs.get("batch_dims", 0)
        if gather.op == "GatherV2":
            axis = self.constant(gather.inputs[2])
        return self.static_dims(gather.inputs[0])[int(axis)]

    def constant(self, value: Value) -> Array | None:
        """The value, if it can only come from one Const."""
        match self.origins(value):
            case [origin] if origin not in self.fed:
                return stored_value(origin.node)
        return None


def stored_value(node: Node) -> Array | None:
    """The value of a well-formed Const; None for any other node."""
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


def optional_inputs(model: Model, entry: Entry) -> set[str]:
    """The inputs of an entry that have a default."""
    values = {name: value_of(model, port.address.tensor) for name, port in entry.inputs.items()}
    return {name for name, value in values.items() if value and has_default(value)}


def without_saver(model: Model, entry: Entry) -> Entry:
    """A graph's entry without what saves or restores variables, unless that is all there is."""
    if entry.signature is not None:
        return entry
    io = model.graph.find("Save", "SaveSlices", "SaveV2", *ops.RESTORES)
    affected = ancestors(io, lambda node: (*node.consumers, *node.control_consumers))
    names = {node.name for node in affected}
    outputs = {
        k: p for k, p in entry.outputs.items() if p.address.tensor.rpartition(":")[0] not in names
    }
    if not (names and outputs):
        return entry
    return replace(
        entry, outputs=outputs, targets=tuple(t for t in entry.targets if t not in names)
    )


def has_default(value: Value) -> bool:
    """Whether an input may be left unfed."""
    return value.node.op == "PlaceholderWithDefault"


def _may_call(node: Node, function: Function) -> bool:
    call = Call.of(node)
    if call is None or call.kind not in (CallKind.IF, CallKind.CASE):
        return True
    selector = call.selector.constant
    if selector is None or (value := selector.numpy()).ndim or value.dtype.kind not in "bi":
        return True
    index = int(not value) if call.kind is CallKind.IF else int(value)
    return function is call.functions[index if 0 <= index < len(call.functions) else -1]


def _handed_to(node: Node, slot: int) -> list[Value] | None:
    """The values that an input becomes; None if the node uses it."""
    if node.op in _CHECKS or node.op == "PlaceholderWithDefault":
        return list(node.outputs[:1])
    return forwarded_to(node, slot)


def _changes_state(node: Node) -> bool:
    return not (
        is_pure_op(node)
        or node.op in VARIABLES
        or node.op in _CHECKS
        or node.op in ops.PASS_THROUGH
        or node.op in ops.V1_CONTROL_FLOW
        or node.op == ARGUMENT
        or _STATE_PRESERVING.fullmatch(node.op)
        or Call.of(node)
    )


def describe(node: Node) -> str:
    """A node's name, with that of its function."""
    return f"{node.name!r} in {node.graph.name!r}" if node.graph.name else repr(node.name)
