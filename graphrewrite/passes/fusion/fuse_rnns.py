"""The pass that speeds up recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Call,
    Context,
    EditError,
    Function,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    ancestors,
    ops,
    rule,
)
from graphrewrite.analysis.placement import is_compiled
from graphrewrite.ir.types.attr_names import LOWERED
from graphrewrite.passes.fusion._placement import is_cpu, may_run_on_first_cpu
from graphrewrite.passes.fusion._rnns.affine import affine_forms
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
        is_cpu(self.device)

    def run(self, graph: Graph, ctx: Context) -> None:
        for_cpu = is_cpu(self.device)

        near_misses: dict[Node, str] = {}

        @rule(*ops.WHILES, guarantee="inference")
        def fuse_rnn(loop: Node, ctx: Context) -> None:
            if scan := _as_scan(loop, ctx):
                _fuse(scan, ctx, for_cpu, near_misses)

        Rules([fuse_rnn, _stack_of_unstacked, _report_tf1_loop]).run(graph, ctx)
        for loop, reason in near_misses.items():
            ctx.skip(loop, f"it does not become a BlockLSTMV2, since {reason}")


def _as_scan(loop: Node, ctx: Context) -> Scan | None:
    call = Call.of(loop)
    if call is None or not all(any(call.functions[1].find(op)) for op in _OPS_OF_EVERY_CELL):
        return None
    if is_compiled(loop):
        raise EditError("XLA compiles it")
    condition, body = call.functions
    scan = Scan(loop, condition, body, ctx)
    if scan.length == 0:
        raise EditError("it takes no step")
    return scan


def _fuse(scan: Scan, ctx: Context, for_cpu: bool, near_misses: dict[Node, str]) -> None:
    forms = affine_forms(scan)
    on_cpu = for_cpu and all(map(may_run_on_first_cpu, (scan.loop, *scan.body)))
    if on_cpu and resembles_lstm(scan, forms):
        try:
            kernel = BlockLstm(scan, forms, ctx)
        except EditError as reason:
            near_misses[scan.loop] = str(reason)
        else:
            _replace(scan, kernel.run())
            return ctx.count("LSTMs fused")
    _replace(scan, _run_unrolled(UnrolledLoop(scan, forms, ctx), on_cpu))
    return ctx.count("loops rebuilt")


def _run_unrolled(unrolled: UnrolledLoop, on_cpu: bool) -> Sequence[Value]:
    loop, body = unrolled.scan.loop, unrolled.scan.body
    # The single-threaded executor takes no Switch or Merge, which an inner If or While may become.
    if not on_cpu or any(map(Call.of, body)) or body.has_v1_control_flow:
        return unrolled.run(Builder(loop), lowered=bool(loop.attrs.get(LOWERED)))

    def run(b: Builder) -> Sequence[Value]:
        assert isinstance(b.graph, Function)
        b.graph.attrs["_noinline"] = True
        return unrolled.run(b, lowered=False)

    return Builder(loop).call(run, name="rnn", executor_type="SINGLE_THREADED_EXECUTOR")


def _replace(scan: Scan, finals: Sequence[Value]) -> None:
    loop = scan.loop
    old_finals = [*(state.final for state in scan.states), *(write.final for write in scan.writes)]
    new = dict(zip(old_finals, finals, strict=True))
    for operand, argument, output in zip(
        loop.inputs, scan.body.arguments, loop.outputs, strict=True
    ):
        if output not in new:
            is_counter = argument in scan.counters
            new[output] = scan.step_count(Builder(loop)) if is_counter else operand
    used = [new[v] if v.use_count or loop.named_by else None for v in loop.outputs]
    needed = {value.node for value in used if value}
    loop.graph.remove_unused(value.node for value in new.values() if value.node not in needed)
    loop.graph.replace(loop, used, ignoring=[state.initial for state in scan.states])
    unused_functions = [f for f in (scan.condition, scan.body) if not (f.callers or f.named_by)]
    loop.graph.model.functions.remove(*unused_functions)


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
