"""With oneDNN, a formula whose constants are within 0.01 of a GELU's runs as that GELU.

That includes a GELU times 1.02, once Grappler has merged the factors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.tf_workarounds import opaque
from graphrewrite.pipeline.workarounds.chains import SCALES, only_uses

_TOLERANCE = 0.01
_ROUNDING = 3e-5  # Of a constant with four or five digits.
_INNER_SCALES = {"Erf": math.sqrt(1 / 2), "Erfc": math.sqrt(1 / 2), "Tanh": math.sqrt(2 / math.pi)}
_CUBIC = 0.044715


def separate_inexact_gelus(graph: Graph) -> None:
    for curve in graph.find(*_INNER_SCALES):
        value = curve.outputs[0]
        if (reader := value.sole_reader) and _is_mistaken_for_gelu(curve, reader):
            reader.set_input(reader.inputs.index(value), opaque(value, f"{curve.name}/inexact"))


def _is_mistaken_for_gelu(curve: Node, reader: Node) -> bool:
    is_complement = curve.op == "Erfc"  # Of the negated argument, and with no 1 to add.
    if reader.op not in (SCALES if is_complement else ops.ADDS):
        return False
    gate = curve if is_complement else reader
    scale, factors = _factored(curve.inputs[0])
    sums = [value.node for value in factors if value.node.op in ops.ADDS and curve.op == "Tanh"]
    candidates = {
        0.5: [_factored(product)[0] for product in _products_after(gate.outputs[0])],
        _INNER_SCALES[curve.op]: [abs(scale)],
    }
    if not is_complement:
        candidates[1.0] = [x.literal for x in gate.inputs if isinstance(x.literal, float)]
    if curve.op == "Tanh":
        candidates[_CUBIC] = [_factored(term)[0] for total in sums for term in total.inputs]
    errors = [
        [abs(value / wanted - 1) for value in values if abs(value - wanted) <= _TOLERANCE]
        for wanted, values in candidates.items()
    ]
    return all(errors) and max(map(max, errors)) > _ROUNDING


def _products_after(value: Value) -> Iterator[Value]:
    return (reader.outputs[0] for reader, _ in only_uses(value, SCALES) if reader.op in SCALES)


def _factored(product: Value) -> tuple[float, list[Value]]:
    """The product of the scalar constants in a product, and its other factors."""
    scale, others, pending = 1.0, [], [(product, 1)]
    while pending:
        value, power = pending.pop()
        node = value.node
        if isinstance(literal := value.literal, float) and literal:
            scale *= literal if power > 0 else 1 / literal
        elif node.op in SCALES and (value is product or value.sole_reader):
            pending += zip(
                node.inputs, (power, power if node.op == "Mul" else -power), strict=False
            )
        else:
            others.append(value)
    return scale, others
