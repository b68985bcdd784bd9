"""Finds the float tensors of a model that must have one dtype.

These are the inputs and outputs that share a type attribute, both sides of a call, a loop variable
all the way round, and the elements of a TensorList or TensorArray. Any edge between two groups
can take a Cast.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from graphrewrite import Call, CallKind, DType, EditError, Function, Model, Node, Value, ops
from graphrewrite.ir.core.calls import check_editable
from graphrewrite.ir.core.forwarding import forwarded_to
from graphrewrite.ir.interprocedural.retype_values import Use
from graphrewrite.ir.query.node_facts import is_fetched, registered_op
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS, IMPLEMENTS
from graphrewrite.ir.types.op_defs import Op, Port

_HANDLES = (DType.RESOURCE, DType.VARIANT)
_CONTAINER_PREFIXES = ("TensorList", "EmptyTensorList", "TensorArray")
_STATEFUL_BUT_NUMERIC = ("CheckNumerics", "CudnnRNN")
_FORWARDERS = ops.PASS_THROUGH | ops.V1_CONTROL_FLOW | {"IdentityN"}
# Their results depend on the bits of a type, and not only on the numbers.
_BITWISE_WORDS = ("Bitcast", "Decode", "Parse", "Serialize", "Fingerprint", "NextAfter", "Random")


@dataclass(eq=False)
class TypeGroup:
    """Outputs and inputs that change their dtype together."""

    dtype: DType | None = None
    values: list[Value] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    is_fixed: bool = False
    sources: list[TypeGroup] = field(default_factory=list)  # The other groups that feed `uses`.
    readers: list[TypeGroup] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        """The nodes that have an input or an output in the group."""
        nodes = (*(value.node for value in self.values), *(node for node, _ in self.uses))
        return list(dict.fromkeys(nodes))


def only_forwards(node: Node) -> bool:
    """Whether a node hands tensors on as they are, to a function, a branch or a list."""
    is_routing = node.op in _FORWARDERS or node.op.startswith(_CONTAINER_PREFIXES)
    return is_routing or node not in node.graph or Call.of(node) is not None


def find_type_groups(model: Model, is_fixed: Callable[[Node], bool]) -> list[TypeGroup]:
    """The groups of all float tensors. One is fixed if it is declared so, or by `is_fixed`."""
    sets = _Sets()
    for graph in model.graphs:
        for node in graph.nodes:
            _tie_node(sets, node, is_fixed(node))
    for function in model.functions.values():
        _tie_function(sets, function)
    return sets.groups()


class _Sets:
    """Disjoint sets of outputs and inputs. Any other key only serves to join sets."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._members: dict[Value | Use, None] = {}
        self._fixed: list[Hashable] = []

    def add(self, members: Iterable[Value | Use]) -> None:
        self._members.update(dict.fromkeys(members))

    def tie(self, first: Hashable, *others: Hashable) -> None:
        root = self._root(first)
        for other in map(self._root, others):
            if other != root:
                self._parents[other] = root

    def fix(self, members: Iterable[Value | Use]) -> None:
        self._fixed += members

    def groups(self) -> list[TypeGroup]:
        by_root: dict[Hashable, TypeGroup] = {}
        for member in self._members:
            value = _value_of(member)
            if not value.dtype or not (value.dtype.is_floating or value.dtype in _HANDLES):
                continue
            group = by_root.setdefault(self._root(member), TypeGroup())
            if isinstance(member, Value):
                group.values.append(member)
            else:
                group.uses.append(member)
            if value.dtype.is_floating:
                group.is_fixed |= group.dtype not in (None, value.dtype)
                group.dtype = value.dtype
        for root in map(self._root, self._fixed):
            if root in by_root:
                by_root[root].is_fixed = True
        groups = [group for group in by_root.values() if group.dtype]
        for group in groups:
            for source in dict.fromkeys(by_root[self._root(_value_of(u))] for u in group.uses):
                if source is not group:
                    group.sources.append(source)
                    source.readers.append(group)
        return groups

    def _root(self, key: Hashable) -> Hashable:
        root = key
        while root in self._parents:
            root = self._parents[root]
        while key != root:
            self._parents[key], key = root, self._parents[key]
        return root


def _value_of(member: Value | Use) -> Value:
    return member if isinstance(member, Value) else member[0].inputs[member[1]]


def _tie_node(sets: _Sets, node: Node, is_fixed: bool) -> None:
    inputs, outputs = node.inputs, node.outputs
    uses = [(node, index) for index in range(len(inputs))]
    sets.add([*inputs, *uses, *outputs])
    for use, value in zip(uses, inputs, strict=True):
        # No Cast fits on a handle, nor between the nodes that make a TF1 loop.
        if value.dtype in _HANDLES or {node.op, value.node.op} <= ops.V1_CONTROL_FLOW:
            sets.tie(use, value)
    call = Call.of(node)
    if call and _is_editable(call):
        _tie_call(sets, call)
        sets.fix([*uses[: call.first_operand], *filter(is_fetched, outputs)])
    elif (op := registered_op(node)) and _can_change(node, op):
        _tie_ports(sets, node, op)
    else:
        is_fixed = True
    if is_fixed or node.can_be_fed:
        sets.fix([*uses, *outputs])


def _can_change(node: Node, op: Op) -> bool:
    if not node.is_well_formed or any(value.is_ref for value in node.inputs):
        return False
    if isinstance(node.graph, Function) and node.graph.is_generic:
        return False
    # The name of a pinned result can go to a new node. For the others that would gain nothing.
    is_plain = only_forwards(node) or node.op in ("Const", "Cast") or len(node.outputs) != 1
    if node.is_pinned and is_plain:
        return False
    if node.op in _FORWARDERS or node.op.startswith(_CONTAINER_PREFIXES):
        return True
    is_bitwise = any(word in node.op for word in _BITWISE_WORDS) or node.op.endswith("Normal")
    return (op.is_pure and not is_bitwise) or node.op.startswith(_STATEFUL_BUT_NUMERIC)


def _tie_ports(sets: _Sets, node: Node, op: Op) -> None:
    inputs = [(node, index) for index in range(len(node.inputs))]
    members = [*_by_port(node, op.inputs, inputs), *_by_port(node, op.outputs, node.outputs)]
    for port, offset, member, dtype in members:
        if node.op.startswith(_CONTAINER_PREFIXES):
            if dtype in _HANDLES or port.type_attr in ("element_dtype", "dtype", "T"):
                sets.tie(node, member)
                continue
        elif dtype not in _HANDLES or node.op in _FORWARDERS:
            # A Cast takes whatever it is given, so its input ties nothing down.
            if port.type_attr and port.type_attr != "SrcT":
                sets.tie((node, port.type_attr), member)
                continue
            if node.op == "IdentityN":
                sets.tie((node, "T", offset), member)
                continue
        sets.fix([member])


def _by_port(
    node: Node, ports: Sequence[Port], members: Sequence[Value | Use]
) -> Iterator[tuple[Port, int, Value | Use, DType | None]]:
    """Each input or output with its port, its position in that, and its dtype."""
    remaining = iter(members)
    for port in ports:
        if port.type_list_attr:
            count = len(node.attrs[port.type_list_attr])
        else:
            count = node.attrs[port.number_attr] if port.number_attr else 1
        for offset, member in zip(range(count), remaining, strict=False):
            yield port, offset, member, _value_of(member).dtype


def _is_editable(call: Call) -> bool:
    try:
        check_editable(call)
    except EditError:
        return False
    return not any(value.is_ref for value in call.operands)


def _tie_call(sets: _Sets, call: Call) -> None:
    node, functions = call.node, call.functions
    for slot in range(call.first_operand, len(node.inputs)):
        sets.tie((node, slot), *forwarded_to(node, slot) or ())
    if call.kind is CallKind.WHILE:
        sets.fix(_returns(functions.pop(0)))
    for function in functions:
        for output, result in zip(node.outputs, _returns(function), strict=True):
            sets.tie(output, result)


def _tie_function(sets: _Sets, function: Function) -> None:
    arguments, returns = function.arguments, _returns(function)
    sets.add([*arguments, *function.results, *returns])
    for use, value in zip(returns, function.results, strict=True):
        if value.dtype in _HANDLES:
            sets.tie(use, value)
    calls = map(Call.of, function.callers)
    is_held = function.named_by or function.is_generic or IMPLEMENTS in function.attrs
    if is_held or not all(call and _is_editable(call) for call in calls):
        sets.fix([*arguments, *returns])
    # Grappler may swap in another implementation of the interface, if the types agree.
    if interface := function.attrs.get(API_IMPLEMENTS):
        sides: list[Sequence[Value | Use]] = [arguments, returns]
        for side, members in enumerate(sides):
            types = hash(tuple(_value_of(member).dtype or 0 for member in members))
            for index, member in enumerate(members):
                sets.tie((interface, side, types, index), member)


def _returns(function: Function) -> list[Use]:
    """The input of each result node, in the order of the results."""
    nodes = {n for v in dict.fromkeys(function.results) for n in v.consumers if n not in function}
    return [(node, 0) for node in sorted(nodes, key=lambda node: node.attrs["index"])]
