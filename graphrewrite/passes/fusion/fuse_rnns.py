"""The pass that speeds up recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Call,
    CallKind,
    Context,
    Declined,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ancestors,
    ops,
    parse_device_type,
    rule,
)
from graphrewrite.passes.fusion._rnns.block_lstm import BlockLstm, resembles_lstm
from graphrewrite.passes.fusion._rnns.scans import Scan
from graphrewrite.passes.fusion._rnns.unrolled_loop import UnrolledLoop

_OPS_OF_EVERY_CELL = ("TensorListGetItem", "MatMul")


@dataclass(frozen=True, kw_only=True)
class FuseRnns(GraphPass):
    """Runs recurrent layers in fewer kernels.

    It takes a While that counts its steps and multiplies one element of a sequence by constant
    weights in each, as the LSTM, GRU, SimpleRNN and custom cells of Keras 2 and 3 do. Those
    products move before the loop, as one. The products with each state are merged, and each round
    of the new loop takes up to ten steps. Any length and any mask will do.

    On CPU the loop also moves into a call that runs on one thread, which spares the scheduling of
    each small kernel. A float32 LSTM with the standard activations and at most 262,144 weights
    becomes one BlockLSTMV2 instead. Converters and XLA do not take that op.

    Freeze the variables first. Loops that XLA compiles and TF1 loops stay as they are.

    Options:
        device: The type, such as 'CPU', that the model will run on.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    device: str | None = None

    def __post_init__(self) -> None:
        if self.device is not None:
            parse_device_type(self.device)

    def run(self, graph: Graph, ctx: Context) -> None:
        for_cpu = self.device is not None and parse_device_type(self.device) == "CPU"
        for loop in graph.find(*ops.WHILES):
            call = Call.of(loop)
            if call and all(any(call.functions[1].find(op)) for op in _OPS_OF_EVERY_CELL):
                with ctx.attempt(loop):
                    _fuse_loop(call, for_cpu, ctx)
        Rules([_stack_of_unstacked, _report_tf1_loop]).run(graph, ctx)


def _fuse_loop(call: Call, for_cpu: bool, ctx: Context) -> None:
    loop, graph, functions = call.node, call.node.graph, call.functions
    ctx.require(not ctx.is_compiled(loop), "XLA compiles it")
    twin = loop
    if len(functions[1].callers) > 1:  # The others may pass other weights.
        twin = graph.copy([loop])[loop]
        functions += Call(twin, CallKind.WHILE).make_private()
    scan = Scan(twin, ctx)
    outputs = _fused(scan, for_cpu, ctx)
    if twin is not loop:
        graph.remove(twin)
    used = [
        new if old.use_count or loop.named_by else None
        for old, new in zip(loop.outputs, outputs, strict=True)
    ]
    needed = {value.node for value in used if value}
    graph.remove_unused(value.node for value in outputs if value.node not in needed)
    graph.replace(loop, used, ignoring=[state.initial for state in scan.states])
    unused = (f for f in dict.fromkeys(functions) if not (f.callers or f.named_by))
    graph.model.functions.remove(*unused)


def _fused(scan: Scan, for_cpu: bool, ctx: Context) -> list[Value]:
    """A new value for each output of the loop."""
    ctx.require(scan.length != 0, "it takes no step")
    is_on_cpu = for_cpu and all(map(ctx.is_local, (scan.loop, *scan.body)))
    if is_on_cpu and resembles_lstm(scan):
        try:
            kernel = BlockLstm(scan, ctx)
        except Declined as reason:
            ctx.skip(scan.loop, f"it does not become a BlockLSTMV2, since {reason}")
        else:
            ctx.count("LSTMs fused")
            return scan.outputs(kernel.run())
    finals = UnrolledLoop(scan, ctx, is_on_cpu=is_on_cpu).run()
    ctx.count("loops rebuilt")
    return scan.outputs(finals)


@rule("TensorListStack")
def _stack_of_unstacked(stack: Node, ctx: Context) -> None:
    match stack.inputs[0]:
        case Value(Node("TensorListFromTensor", [tensor, _]), is_exclusive=True):
            length = (ctx.shape(tensor).dims or [None])[0]
            if length and stack.attrs["num_elements"] in (-1, length):
                stack.graph.replace(stack, tensor)


@rule("LoopCond")
def _report_tf1_loop(condition: Node, ctx: Context) -> None:
    def within_loop(node: Node) -> Sequence[Node]:
        return () if node.op in ops.EXITS else node.consumers

    found = {node.op for node in ancestors([condition], within_loop)}
    if {"TensorArrayReadV3", "MatMul"} <= found:
        ctx.skip(condition, "it is a TF1 loop; only a While is rewritten")
