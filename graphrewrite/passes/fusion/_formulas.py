"""Finds where a formula ends, and whether it is already written as wanted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from graphrewrite import Builder, Node, Value, ops

ALREADY_FASTEST = "it is already in its fastest form"

_MAX_FOLLOWERS = 16
_ARITHMETIC = ops.ADDS | ops.BIAS_ADDS | ops.PASS_THROUGH | ops.RESHAPES
_ARITHMETIC |= {"AddN", "Div", "Inv", "Mul", "Neg", "RealDiv", "Reciprocal", "Sub"}


def followers(node: Node) -> Iterator[Value]:
    """The values that sums and products make of a node's result, the nearest first."""
    found = [node]
    for current in itertools.islice(found, _MAX_FOLLOWERS):
        yield current.outputs[0]
        found += [n for n in current.consumers if n.op in _ARITHMETIC and n not in found]


def is_spelled(value: Value, write: Callable[[Builder], Value]) -> bool:
    """Whether `value` is computed by just the nodes that `write` would add."""
    return _is_like(value, write(cast(Builder, _Recorder())))


class _Call(NamedTuple):
    op: str
    operands: tuple[Any, ...]


class _Recorder:
    def __getattr__(self, op: str) -> Callable[..., _Call]:
        return lambda *operands, **attrs: _Call(op, operands)


def _is_like(value: Value, wanted: Any) -> bool:
    value = value.source
    if isinstance(wanted, Value):
        return value is wanted.source
    if not isinstance(wanted, _Call):
        tensor = value.constant
        return (
            tensor is not None
            and tensor.shape == np.shape(wanted)
            and np.allclose(tensor.numpy(), wanted, rtol=3e-7, atol=0)
        )
    return value.node.op == wanted.op and all(map(_is_like, value.node.inputs, wanted.operands))
