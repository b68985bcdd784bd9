"""Estimates which tensors may pass 65504, the largest float16, when inputs are in the hundreds.

Each tensor gets a degree, and is expected to be about 256 to that power: weights, normalized and
squashed values have 0, inputs 1, and their squares 2. It is an estimate, not a bound.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from graphrewrite import DType, Node, Value, ops
from graphrewrite.passes.precision._type_groups import TypeGroup, only_forwards

_BASE = 256
_UNBOUNDED = 8.0  # A finite cap, so that the degrees in a loop converge.
_SMALL_RESULTS = frozenset(
    {"Sigmoid", "Tanh", "Softmax", "Softsign", "Relu6", "Erf", "Erfc", "Sin", "Cos", "Sign"}
    | {"Log", "Log1p", "OneHot", "ZerosLike", "OnesLike", "RandomUniform", "RandomStandardNormal"}
    | ops.VARIABLE_READS
    | ops.VARIABLES
)
_POWERS = {"Square": 2, "SquaredDifference": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}


def find_overflows(groups: Sequence[TypeGroup], peaks: Mapping[TypeGroup, float]) -> set[TypeGroup]:
    """The groups that compute or read a value which may be too large. `peaks` are of constants."""
    owners = {value: group for group in groups for value in group.values}
    feeders = {group: _feeders(group, owners) for group in groups}
    degrees: dict[TypeGroup, float] = {}
    order, is_stable = list(_postorder(feeders)), False
    while not is_stable:
        is_stable = True
        for group in order:
            known = [degrees[feeder] for feeder in feeders[group] if feeder in degrees]
            node = _operation(group)
            if group in peaks:
                degree = _degree_of_constant(peaks[group])
            else:
                degree = _degree(node, known) if node else max(known, default=1)
            degree = min(max(degree, -_UNBOUNDED), _UNBOUNDED)
            if group not in degrees or degree > degrees[group]:
                degrees[group], is_stable = degree, False
    return {g for g in groups if any(degrees[each] > 1 for each in (g, *g.sources))}


def _operation(group: TypeGroup) -> Node | None:
    """The node that computes a group's values, unless they are only handed on."""
    nodes = group.nodes
    return nodes[0] if len(nodes) == 1 and not only_forwards(nodes[0]) else None


def _feeders(group: TypeGroup, owners: Mapping[Value, TypeGroup]) -> list[TypeGroup]:
    node = _operation(group)
    return [owners[value] for value in node.inputs if value in owners] if node else group.sources


def _postorder(feeders: Mapping[TypeGroup, list[TypeGroup]]) -> Iterator[TypeGroup]:
    seen: set[TypeGroup] = set()
    stack: list[tuple[TypeGroup | None, Iterator[TypeGroup]]] = [(None, iter(feeders))]
    while stack:
        group, rest = stack[-1]
        if following := next((feeder for feeder in rest if feeder not in seen), None):
            seen.add(following)
            stack.append((following, iter(feeders[following])))
        else:
            stack.pop()
            yield from filter(None, [group])


def _degree_of_constant(peak: float) -> float:
    return 0 if peak < _BASE else 1 if peak < _BASE**2 else _UNBOUNDED


def _degree(node: Node, inputs: list[float]) -> float:
    largest = max(inputs, default=1)
    match node.op, inputs:
        case "Cast", [] if node.attrs.get("SrcT") is DType.BOOL:
            return 0
        case op, _ if op in _SMALL_RESULTS:
            return 0
        case op, _ if op in _POWERS:
            return largest * _POWERS[op]
        case op, _ if op == "Mul" or op in ops.CONTRACTIONS:
            return sum(inputs)
        case (("RealDiv" | "Div" | "DivNoNan"), [dividend, divisor]):
            return dividend - divisor
        case "Pow", [base, _] if (power := node.inputs[1].constant) and power.size == 1:
            return base * float(power.numpy().item())
        case (("Exp" | "Expm1" | "Pow" | "Prod" | "Cumprod" | "Sinh" | "Cosh"), _):
            return _UNBOUNDED
        case (("Sum" | "Cumsum"), _):
            return largest + 0.5
        case "Minimum", [_, _]:
            return min(inputs)
    return largest
