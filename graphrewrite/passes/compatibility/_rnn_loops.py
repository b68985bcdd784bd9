"""One recurrent layer as a While of ordinary ops, with cuDNN's equations and order of gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphrewrite import Builder, Value

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_NO_LIMIT = -1


class Weights(NamedTuple):
    """Each matrix has a column for each unit of each gate."""

    kernel: Value
    recurrent_kernel: Value
    bias: Value
    recurrent_bias: Value
    units: int


class Sequences(NamedTuple):
    """A tensor of the shape [time, batch, features]."""

    values: Value
    steps: int | None
    lengths: Value | None
    """None if no sequence is padded."""


def run_layer(
    b: Builder,
    mode: str,
    sequences: Sequences,
    states: Sequence[Value],
    weights: Weights,
    *,
    is_backward: bool,
    keeps_outputs: bool,
) -> tuple[Value | None, list[Value]]:
    """The output at each step, zero for padding, and each sequence's states at its own end."""
    x, lengths, dtype = sequences.values, sequences.lengths, sequences.values.dtype

    def in_order(value: Value) -> Value:
        if not is_backward:
            return value
        if lengths is None:
            return b.ReverseV2(value, [0])
        return b.ReverseSequence(value, lengths, seq_dim=0, batch_dim=1)

    # The inputs of all steps take one product, outside the loop.
    steps, batch, features = b.Unpack(b.Shape(x), num=3)
    product = b.MatMul(b.Reshape(in_order(x), [-1, features]), weights.kernel)
    width = GATES[mode] * weights.units
    projected = b.Reshape(b.BiasAdd(product, weights.bias), [steps, batch, width])
    element_shape = [-1, weights.units]
    lists = (
        [b.TensorListReserve(element_shape, steps, element_dtype=dtype)] if keeps_outputs else []
    )

    def step(b: Builder, count: Value, limit: Value, time: Value, *carried: Value) -> list[Value]:
        old, lists = carried[: len(states)], carried[len(states) :]
        recurrent = b.BiasAdd(b.MatMul(old[0], weights.recurrent_kernel), weights.recurrent_bias)
        new = _CELLS[mode](b, b.GatherV2(projected, time, 0), recurrent, old)
        output = new[0]
        if lengths is not None:
            is_real = b.ExpandDims(b.Less(time, lengths), 1)
            output = b.SelectV2(is_real, output, b.ZerosLike(output)) if lists else output
            new = [b.SelectV2(is_real, *pair) for pair in zip(new, old, strict=True)]
        written = [b.TensorListSetItem(each, time, output) for each in lists]
        return [b.AddV2(count, 1), limit, b.AddV2(time, 1), *new, *written]

    # tf2onnx takes the first two variables of any loop for the counter and its limit.
    _, _, _, *carried = b.while_loop(
        lambda b, count, limit, time, *_: b.Less(time, steps),
        step,
        [0, _NO_LIMIT, 0, *states, *lists],
        output_shapes=[[]] * 3 + [element_shape] * len(states) + [[]] * len(lists),
    )
    if not keeps_outputs:
        return None, carried
    outputs = b.TensorListStack(
        carried.pop(), element_shape, element_dtype=dtype, num_elements=sequences.steps or -1
    )
    return in_order(outputs), carried


def _lstm(b: Builder, x: Value, h: Value, states: Sequence[Value]) -> list[Value]:
    enter, forget, candidate, leave = b.Split(1, b.AddV2(x, h), num_split=4)
    c = b.AddV2(b.Mul(b.Sigmoid(forget), states[1]), b.Mul(b.Sigmoid(enter), b.Tanh(candidate)))
    return [b.Mul(b.Sigmoid(leave), b.Tanh(c)), c]


def _gru(b: Builder, x: Value, h: Value, states: Sequence[Value]) -> list[Value]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        b.Split(1, each, num_split=3) for each in (x, h)
    )
    reset, update = b.Sigmoid(b.AddV2(x_reset, h_reset)), b.Sigmoid(b.AddV2(x_update, h_update))
    candidate = b.Tanh(b.AddV2(x_new, b.Mul(reset, h_new)))
    return [b.AddV2(b.Mul(update, states[0]), b.Mul(b.Sub(1, update), candidate))]


_CELLS: dict[str, Callable[[Builder, Value, Value, Sequence[Value]], list[Value]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda b, x, h, _: [b.Tanh(b.AddV2(x, h))],
    "rnn_relu": lambda b, x, h, _: [b.Relu(b.AddV2(x, h))],
}
"""The new states, from the products of the input and of the state with their matrices."""
