"""The pass that speeds up recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    Declined,
    Function,
    Graph,
    GraphPass,
    Guarantee,
    Node,
    Rules,
    Value,
    parse_device_type,
    rule,
)
from graphrewrite.passes.fusion._rnns.block_lstm import BlockLstm
from graphrewrite.passes.fusion._rnns.lstm_cells import resembles_lstm
from graphrewrite.passes.fusion._rnns.repeated_cells import (
    chains,
    stack_without_unpacking,
)
from graphrewrite.passes.fusion._rnns.replacement import (
    loops_with_products,
    replace_loop,
    replace_unrolled,
)
from graphrewrite.passes.fusion._rnns.scans import Scan
from graphrewrite.passes.fusion._rnns.unrolled_loop import REBUILT, UnrolledLoop


@dataclass(frozen=True, kw_only=True)
class FuseRnns(GraphPass):
    """Runs recurrent layers in fewer kernels.

    It takes a While that counts its steps, reads one element of a sequence in each, from a
    TensorList or by a gather or a slice, and multiplies by constant weights. The cells of Keras and
    of TF1 do, and so do most custom ones. The products of the inputs move before the loop, as one.
    The products with each state are merged, and each round of the new loop takes up to ten steps.
    Any length and any mask will do.

    On CPU the loop also moves into a call that runs on one thread, which spares the scheduling of
    each small kernel. A wide layer keeps a loop on all threads for large batches.
    A float32 LSTM with the standard activations and at most 262,144 weights
    becomes one BlockLSTMV2 instead, with or without peepholes, and so does each cell of a stack.
    A large batch is cut into blocks of rows, which run at the same time.
    Each step of TF1's GRUCell becomes one GRUBlockCell. Converters and XLA do not take those ops.
    A layer that was unrolled for four steps or more is rolled up for all this, on CPU only.

    Freeze the variables and run `raise_tf1_loops` first. Loops that XLA compiles stay as they are.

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
        if isinstance(graph, Function) and any(REBUILT in node.attrs for node in graph.callers):
            return
        for call in loops_with_products(graph):
            if REBUILT not in call.node.attrs:
                with ctx.attempt(call.node):
                    ctx.require(not ctx.is_compiled(call.node), "XLA compiles it")
                    replace_loop(call, lambda scan: _fused(scan, for_cpu, ctx), ctx)
        has_rolled = False
        while any(_roll_up(chain, for_cpu, ctx) for chain in chains(graph)):
            has_rolled = True
        tidy = [stack_without_unpacking] if has_rolled else []
        Rules([_stack_of_unstacked, *tidy]).run(graph, ctx)


def _roll_up(chain: Sequence[Node], for_cpu: bool, ctx: Context) -> bool:
    """Fuses the steps around a chain of products, and says whether it did."""
    with ctx.attempt(chain[0]):
        ctx.require(not ctx.is_compiled(chain[0]), "XLA compiles it")
        is_on_cpu = for_cpu and all(map(ctx.is_local, chain))
        ctx.require(is_on_cpu, "an unrolled layer is rolled up only for device='CPU'")
        replace_unrolled(chain, lambda scan: _fused(scan, for_cpu, ctx), ctx)
        ctx.count("layers rolled up")
        return True
    return False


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
