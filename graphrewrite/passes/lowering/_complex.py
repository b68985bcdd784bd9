"""Computes the real results of complex arithmetic without complex tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphrewrite import Builder, Context, Declined, DType, Graph, Node, Value, ancestors, ops
from graphrewrite.passes.lowering import _shared
from graphrewrite.passes.lowering._fourier import Pair, multiply, transform

_REAL_DTYPES = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
_PART_BY_PART = (ops.MOVES | ops.ADDS | {"AddN", "Identity", "Mean", "Neg", "Sub", "Sum"}) - {
    "CheckNumerics"
}
_REAL_RESULTS = ("Angle", "Cast", "ComplexAbs", "IRFFT", "Imag", "Real", "Shape")


def lower_complex(graph: Graph, ctx: Context) -> None:
    ends = {node for node in graph.find(*_REAL_RESULTS) if _ends_complex(node)}
    if not ends:
        return
    order = {node: position for position, node in enumerate(graph.sorted())}
    pairs: dict[Value, Pair] = {}
    for end in sorted(ends, key=order.__getitem__):
        with ctx.attempt(end):
            known, op = dict(pairs), end.op
            for node in sorted(ancestors([end], _complex_producers), key=order.__getitem__):
                ctx.require(not node.can_be_fed, f"'{node.name}' can be fed")
                inputs = [known.get(value, value) for value in _shared.operands(node, ctx)]
                if node is end:
                    node.forward(_real_result(node, inputs, ctx))
                elif node.outputs[0] not in known:
                    known.update(zip(node.outputs, _pairs(node, inputs, ctx), strict=True))
            pairs = known
            ctx.count(op)
    graph.remove_unused(part.node for pair in pairs.values() for part in pair)


def _ends_complex(node: Node) -> bool:
    return any(_complex_producers(node)) and node.outputs[0].dtype not in _REAL_DTYPES


def _complex_producers(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if value.dtype in _REAL_DTYPES]


def _pairs(node: Node, operands: list[Any], ctx: Context) -> list[Pair]:
    if node.op in _PART_BY_PART:
        parts = []
        for part in (0, 1):
            inputs = [each[part] if isinstance(each, tuple) else each for each in operands]
            attrs = {
                k: v for k, v in node.attrs.items() if k not in ("T", "Tparams") and k[0] != "_"
            }
            parts.append(node.graph.add(node.op, inputs, name=node.name, attrs=attrs).outputs)
        return list(zip(*parts, strict=True))
    return [_pair(Builder(node), node, operands, ctx)]


def _pair(b: Builder, node: Node, operands: list[Any], ctx: Context) -> Pair:
    match node.op, operands:
        case "Const", []:
            array = node.attrs["value"].numpy()
            return b.constant(np.array(array.real)), b.constant(np.array(array.imag))
        case "Complex", [real, imag]:
            if (dims := ctx.dims(real)) is not None and dims == ctx.dims(imag):
                return real, imag
            return b.AddV2(real, b.ZerosLike(imag)), b.AddV2(imag, b.ZerosLike(real))
        case "Cast", [x]:
            real, imag = x if isinstance(x, tuple) else (x, b.ZerosLike(x))
            dtype = _REAL_DTYPES[node.attrs["DstT"]]
            return b.Cast(real, DstT=dtype), b.Cast(imag, DstT=dtype)
        case "Conj", [(real, imag)]:
            return real, b.Neg(imag)
        case "Mul", [x, y]:
            return multiply(b, x, y, b.Mul)
        case "RealDiv", [x, (real, imag)]:
            norm = b.AddV2(b.Square(real), b.Square(imag))
            return multiply(b, x, (b.RealDiv(real, norm), b.RealDiv(b.Neg(imag), norm)), b.Mul)
        case "Exp", [(real, imag)]:
            return multiply(b, (b.Exp(real), None), (b.Cos(imag), b.Sin(imag)), b.Mul)
        case "RFFT", [x, _]:
            length = _length(node, ctx)
            return transform(b, (x, None), length, length, length // 2 + 1, ctx)
        case "FFT" | "IFFT", [x]:
            length = _length(node, ctx)
            inverse = np.full(length, 1 / length) if node.op == "IFFT" else None
            return transform(b, x, length, length, length, ctx, inverse=inverse)
    raise Declined(f"it reads a complex {node.op}")


def _real_result(node: Node, operands: list[Any], ctx: Context) -> Any:
    b, (real, imag) = Builder(node), operands[0]
    match node.op:
        case "Real" | "Imag":
            return real if node.op == "Real" else imag
        case "Cast":
            ctx.require(node.attrs["DstT"] is not DType.BOOL, "it tests a complex number for zero")
            return b.Cast(real, DstT=node.attrs["DstT"])
        case "Shape":
            return b.Shape(real, out_type=node.attrs["out_type"])
        case "Angle":
            return b.Atan2(imag, real)
        case "ComplexAbs":
            return b.Sqrt(b.AddV2(b.Square(real), b.Square(imag)))
    length = _length(node, ctx)
    bins = np.arange(length // 2 + 1)
    # The other half of the spectrum mirrors this one.
    weights = np.where((bins == 0) | (2 * bins == length), 1, 2) / length
    signal, unused = transform(b, (real, imag), len(bins), length, length, ctx, inverse=weights)
    node.graph.remove_unused([unused.node])
    return signal


def _length(node: Node, ctx: Context) -> int:
    """That of a transform. Without an operand for it, it is the size of the last axis."""
    given = node.inputs[1].literal if len(node.inputs) > 1 else ctx.shape(node.inputs[0]).dims
    length: int = ctx.require((given or (None,))[-1] or None, "the length of its transform varies")
    return length
