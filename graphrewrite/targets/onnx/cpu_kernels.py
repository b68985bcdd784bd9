"""Replaces the ops that `serve` writes for recurrent layers on a CPU, which tf2onnx lacks."""

from __future__ import annotations

import numpy as np

from graphrewrite import Builder, Context, DType, Node, Value, rule
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.targets.onnx.markers import onnx_op


@rule("BlockLSTMV2", guarantee="inference")
def _mark_block_lstm(lstm: Node, ctx: Context) -> None:
    length, x, c, h, *parameters = lstm.inputs
    others = lstm.outputs[:-1]
    ctx.require(not any(value.use_count for value in others), "more than its h is read")
    ctx.require(
        x.dtype is DType.FLOAT32 and lstm.attrs["cell_clip"] <= 0, "it clips, or is float16"
    )
    weights, *peepholes, bias = (
        ctx.require(value.constant, "its weights vary").numpy() for value in parameters
    )
    b, units = Builder(lstm), len(bias) // 4
    i, f, g, o = np.split(np.arange(len(bias)), 4)
    order = np.concatenate([i, o, f, g])
    kernel, recurrent = (part.T[None, order] for part in np.split(weights, [len(weights) - units]))
    biases = np.concatenate([bias[order], np.zeros_like(bias)])[None]
    inputs: list[Value | None] = [x, *map(b.constant, (kernel, recurrent, biases))]
    inputs.append(b.Fill(b.Slice(b.Shape(x), [1], [1]), b.Cast(length, DstT=DType.INT32)))
    inputs += [b.ExpandDims(h, 0), b.ExpandDims(c, 0)]
    if lstm.attrs["use_peephole"]:
        inputs.append(b.constant(np.concatenate([peepholes[gate] for gate in (0, 2, 1)])[None]))
    (result,) = onnx_op(b, "LSTM", inputs, [Shape((None, 1, None, units))], hidden_size=units)
    lstm.graph.replace(lstm, [*[None] * len(others), b.Squeeze(result, squeeze_dims=[1])])


@rule("GRUBlockCell", guarantee="inference")
def _spell_out_gru_cell(cell: Node, ctx: Context) -> None:
    x, h, gate_weights, weights, gate_bias, bias = cell.inputs
    b = Builder(cell)
    gates = b.Sigmoid(b.BiasAdd(b.MatMul(b.ConcatV2([x, h], 1), gate_weights), gate_bias))
    reset, update = b.Split(1, gates, num_split=2)
    new = b.Tanh(b.BiasAdd(b.MatMul(b.ConcatV2([x, b.Mul(reset, h)], 1), weights), bias))
    cell.graph.replace(cell, [reset, update, new, b.AddV2(new, b.Mul(update, b.Sub(h, new)))])


@rule("BroadcastArgs")
def _spell_out_broadcast(node: Node, ctx: Context) -> None:
    first, second = node.inputs
    is_alike = ctx.shape(first).size is not None and ctx.shape(first) == ctx.shape(second)
    ctx.require(is_alike, "its shapes may differ in rank")
    b = Builder(node)
    node.graph.replace(node, b.SelectV2(b.Equal(first, 1), second, first))


RULES = (_mark_block_lstm, _spell_out_gru_cell, _spell_out_broadcast)
