"""The pass that speeds up recurrent layers."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Call,
    CallKind,
    Context,
    Declined,
    Function,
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
from graphrewrite.passes.fusion._rnns.block_lstm import BlockLstm
from graphrewrite.passes.fusion._rnns.lstm_cells import resembles_lstm
from graphrewrite.passes.fusion._rnns.repeated_cells import (
    RepeatedCell,
    chains,
    stack_without_unpacking,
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
        for call in filter(None, map(Call.of, graph.find(*ops.WHILES))):
            if any(call.functions[1].find("MatMul")) and REBUILT not in call.node.attrs:
                with ctx.attempt(call.node):
                    _fuse_loop(call, for_cpu, ctx)
        has_rolled = False
        while any(_roll_up(chain, for_cpu, ctx) for chain in chains(graph)):
            has_rolled = True
        tidy = [stack_without_unpacking] if has_rolled else []
        Rules([_stack_of_unstacked, *tidy]).run(graph, ctx)


def remove_unneeded(graph: Graph, old: Container[Node], kept: Iterable[Value]) -> None:
    """Removes the new nodes that no kept value needs, such as the sequences that nothing reads."""
    needed = ancestors((v.node for v in kept), lambda node: () if node in old else node.producers)
    graph.remove(*(node for node in graph if node not in old and node not in needed))


def remove_uncalled(functions: Sequence[Function]) -> None:
    unused = [f for f in dict.fromkeys(functions) if not (f.callers or f.named_by)]
    functions[0].model.functions.remove(*unused)


def _fuse_loop(call: Call, for_cpu: bool, ctx: Context) -> None:
    loop, graph, functions = call.node, call.node.graph, call.functions
    ctx.require(not ctx.is_compiled(loop), "XLA compiles it")
    old, twin = set(graph.nodes), loop
    if len(functions[1].callers) > 1:  # The others may pass other weights.
        twin = graph.copy([loop])[loop]
        functions += Call(twin, CallKind.WHILE).make_private()
    scan = Scan(twin, ctx)
    outputs = _fused(scan, for_cpu, ctx)
    used = [
        new if output.use_count or loop.named_by else None
        for output, new in zip(loop.outputs, outputs, strict=True)
    ]
    remove_unneeded(graph, old, filter(None, used))
    ignored = [state.initial for state in scan.states]
    ctx.keep_effects(loop, ignored, filter(None, used))
    graph.replace(loop, used, ignoring=ignored)
    remove_uncalled(functions)


def _roll_up(chain: Sequence[Node], for_cpu: bool, ctx: Context) -> bool:
    """Fuses the steps around a chain of products, and says whether it did."""
    graph = chain[0].graph
    with ctx.attempt(chain[0]):
        ctx.require(not ctx.is_compiled(chain[0]), "XLA compiles it")
        is_on_cpu = for_cpu and all(map(ctx.is_local, chain))
        ctx.require(is_on_cpu, "an unrolled layer is rolled up only for device='CPU'")
        old, cell = set(graph.nodes), RepeatedCell(chain, ctx)
        scan = Scan(cell.add_loop(), ctx)
        outputs = _fused(scan, for_cpu, ctx)
        remove_unneeded(graph, old, outputs)
        remove_uncalled([scan.condition, scan.body])
        cell.replace(outputs)
        graph.remove_unused(value.node for value in outputs)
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
