from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Function,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Shape,
    UsageError,
    Value,
    ancestors,
    ops,
)
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.errors import suggestion
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.types.attr_names import OUTPUT_SHAPES
from graphrewrite.passes.batching._regions import (
    Region,
    RegionFinder,
    needed_by,
    used_outputs,
    with_callees,
)
from graphrewrite.transforms.batch_rows.roles import Shared, Unproven
from graphrewrite.transforms.batch_rows.trace import state_write
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.inline_call import inline_readers
from graphrewrite.transforms.weight_storage import MIN_BYTES

_MAX_BATCH_SIZE = 10_000  # The proof holds up to `BATCH` rows.
_UNLIMITED = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class AddBatching(ModelPass):
    """Joins the rows of concurrent requests into one batch, inside the model.

    The part of each signature that provably keeps its rows apart moves into a `BatchFunction`.
    What comes before and after it, such as parsing or decoding, still runs for each request. So
    unlike a server's own batching it allows scalar inputs and constant outputs, and it works in
    any loader. Each caller gets its own rows, and a request with more than `max_batch_size` is
    split.

    A request that fails in that part fails its whole batch. Inputs that meet there need equally
    many rows, and the model can no longer be trained. A model is refused if its rows mix, if it
    writes state, or if most of its products cannot be shown to work row by row. The batch size
    must be free and the other sizes fixed; see `free_batch` and `set_input_shapes`.

    Options:
        max_batch_size: The most rows that run at once.
        batch_timeout_micros: How long a request waits for a batch to fill.
        num_batch_threads: How many batches run at once.
        allowed_batch_sizes: Pads each batch to one of these, for XLA or a GPU. They rise to
            `max_batch_size`.
        signatures: The keys of the signatures to batch. By default all.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    max_batch_size: int
    batch_timeout_micros: int = 1000
    num_batch_threads: int = 1
    allowed_batch_sizes: Sequence[int] = ()
    signatures: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_batch_size", 1, _MAX_BATCH_SIZE),
            ("batch_timeout_micros", 0, _UNLIMITED),
            ("num_batch_threads", 1, 1024),
        ):
            if not isinstance(given := getattr(self, name), int) or not low <= given <= high:
                raise UsageError(f"{name} must be from {low} to {high:,}, not {given!r}.")

    def run(self, model: Model, ctx: Context) -> None:
        sizes = list(self.allowed_batch_sizes)
        if sizes and (
            sizes != sorted(set(sizes)) or sizes[0] < 1 or sizes[-1] != self.max_batch_size
        ):
            raise UsageError(f"allowed_batch_sizes must rise to max_batch_size, unlike {sizes}.")
        chosen = self._endpoints(model)
        for endpoint in chosen:
            _check_can_share(endpoint, model)
        inline_readers((value for e in chosen for value in e.top.input_values), ctx)
        _fold_fixed_sizes(ctx)
        finder = RegionFinder(chosen := self._endpoints(model), ctx)
        if mixing := finder.mixing(value for e in chosen for value in e.top.output_values):
            raise UsageError(
                f"The rows of a batch mix in {mixing}, so requests would affect each other."
            )
        regions = finder.regions()
        _check_coverage(regions, finder, chosen, ctx)
        # All are copied first, since a region may compute again what another returns.
        outlined = [(*_outline(each, finder), finder.awaited_by(each)) for each in regions]
        for region, (function, operands, awaited) in zip(regions, outlined, strict=True):
            if len(_requests_behind(region, chosen)) > 1:
                ctx.warn("Each request must now give its batched inputs equally many rows.")
            batch = self._add_call(model, function, operands, region)
            batch.add_control_inputs(awaited)
            _read_results(region, batch, finder)
            ctx.count("nodes batched", function.node_count)
        remove_dead_code(model)

    def _endpoints(self, model: Model) -> list[Endpoint]:
        for key in self.signatures:
            if key not in model.signatures:
                hint = suggestion(key, model.signatures)
                raise UsageError(f"There is no signature '{key}'.{hint}")
        return [e for e in endpoints_of(model) if not self.signatures or e.key in self.signatures]

    def _add_call(
        self, model: Model, function: Function, captured: list[Value], region: Region
    ) -> Node:
        others = (node for graph in model.graphs for node in graph.find(ops.BATCH_FUNCTION))
        queue, taken = function.name, {node.attrs["shared_name"] for node in others}
        while queue in taken:  # Nodes with one queue would run each other's requests.
            queue += "_"
        results = Builder(model.graph).BatchFunction(
            list(region.inputs),
            captured,
            name="batch/BatchFunction",
            f=function.name,
            Tout=[value.dtype for value in function.results],
            shared_name=queue,
            num_batch_threads=self.num_batch_threads,
            batch_timeout_micros=self.batch_timeout_micros,
            # With splitting, the last allowed size bounds a batch, and these only a request.
            enable_large_batch_splitting=True,
            allowed_batch_sizes=list(self.allowed_batch_sizes or range(1, self.max_batch_size + 1)),
            max_batch_size=_UNLIMITED,
            max_enqueued_batches=_UNLIMITED,
        )
        node: Node = results[0].node
        return node


def _check_can_share(endpoint: Endpoint, model: Model) -> None:
    needed = needed_by(endpoint)
    if any(node.op == ops.BATCH_FUNCTION for node in with_callees(needed)):
        raise UsageError(f"There is batching in {endpoint} already. Run remove_batching first.")
    if write := state_write(needed, model):
        raise UsageError(
            f"The {write.node.op} '{write.node.name}' of {endpoint} updates "
            f"'{write.resource.name}', so its requests cannot run as one. Run expose_state first, "
            "or name other `signatures`."
        )


def _fold_fixed_sizes(ctx: Context) -> None:
    """A part that reads only a fixed size of another batch must not take that batch as an input."""
    graph = ctx.model.graph
    readers = [reader for node in graph.find("Shape") for reader in node.consumers]
    picks = (n for n in readers if n.op in ops.SELECTIONS | ops.GATHERS and not n.control_inputs)
    regions = V1Regions(graph)
    values = (v for n in picks if not regions.encloses(n) and not n.can_be_fed for v in n.outputs)
    known = {value: (ctx.elements(value), ctx.shape(value).dims) for value in values}
    for value, (elements, dims) in known.items():
        if elements and None not in elements:
            sizes = np.array(elements).reshape([size or 0 for size in dims or ()])
            value.redirect(Builder(value.node).constant(sizes, value.dtype))


def _check_coverage(
    regions: Sequence[Region], finder: RegionFinder, chosen: Sequence[Endpoint], ctx: Context
) -> None:
    batched = {node for each in regions for node in each.nodes if node not in each.staying}
    left = [node for node in finder.products if node not in batched]
    if regions and (not left or 2 * len(left) < len(finder.products)):
        for node in left:
            ctx.skip(node, f"the rows cannot be followed through {finder.cause(node)}")
        if left:
            total = len(finder.products)
            ctx.warn(f"Of {total} products, {len(left)} still run for each request.")
        return
    outputs = [value.node for endpoint in chosen for value in endpoint.top.output_values]
    if not (nodes := left or outputs):
        raise UsageError("The model has no outputs.")
    raise UsageError(_why_not(finder.cause(nodes[0]), chosen))


def _why_not(doubt: Unproven, chosen: Sequence[Endpoint]) -> str:
    cause = doubt.cause
    for key, tensor in (item for endpoint in chosen for item in endpoint.top.inputs.items()):
        if any(value.node is cause for value in tensor.values):
            return (
                f"The input '{key}' is {tensor.shape}, and requests can be joined only if their "
                "first size is free and the others are fixed. See free_batch and set_input_shapes."
            )
    return (
        f"It cannot be shown that {doubt} keeps the rows of a batch apart, so too little would be "
        "batched. If serve wrote that node, run add_batching before it. Otherwise try first "
        "raise_tf1_loops for a loop, strip_debug_ops for an assertion, or bind_inputs for a flag."
    )


def _requests_behind(region: Region, chosen: Sequence[Endpoint]) -> list[Value]:
    """The inputs of one endpoint that a region's batches come from, if it takes several."""
    before = ancestors(value.node for value in region.inputs) if len(region.inputs) > 1 else ()
    return max(([v for v in e.top.input_values if v.node in before] for e in chosen), key=len)


def _outline(region: Region, finder: RegionFinder) -> tuple[Function, list[Value]]:
    """The function, and what it takes besides the batches: state, and weights that others read.

    The kernel takes those from any one request of a batch, so they must not depend on it.
    """
    captured: dict[Value, None] = {}

    def is_captured(value: Value) -> bool:
        node = value.node
        if finder.traced[value].role is not Shared.FIXED or (node.inputs and not node.can_be_fed):
            return False
        if value.constant is None:
            return True
        is_shared = any(reader not in region.nodes for reader in node.consumers)
        return is_shared and value.constant.nbytes >= MIN_BYTES and not node.control_inputs

    def inside(node: Node) -> list[Node]:
        values = [value for value in node.inputs if value not in region.inputs]
        captured.update(dict.fromkeys(filter(is_captured, values)))
        return [value.node for value in values if value not in captured]

    nodes = ancestors(region.results, inside)
    function = region.results[0].graph.model.functions.add("batched")
    arguments = {value: function.add_argument(value) for value in (*region.inputs, *captured)}
    for value in region.inputs:
        shape = Shape([None, *finder.traced[value].dims[1:]])
        arguments[value].node.attrs[OUTPUT_SHAPES] = [shape]
    waits = {control: () for node in nodes for control in node.control_inputs}
    ordered = [node for node in region.results[0].graph.sorted() if node in nodes]
    copies = function.copy(ordered, values=arguments, controls=waits)
    for node in region.results:
        for value in used_outputs(node):
            function.add_result(copies[node].outputs[value.index])
    return function, list(captured)


def _read_results(region: Region, batch: Node, finder: RegionFinder) -> None:
    b, results = Builder(batch), iter(batch.outputs)
    for node in region.nodes:
        if node not in region.staying and node not in region.results:
            for waiter in node.control_consumers:
                if waiter not in region.nodes or waiter in region.staying:
                    waiter.remove_control_inputs([node])
                    waiter.add_control_inputs([batch])
    # The op declares no shapes, and answers a request without rows with an empty vector.
    used = {node: used_outputs(node) for node in region.results}
    for node, values in used.items():
        new = {v: b.Reshape(next(results), [-1, *finder.traced[v].dims[1:]]) for v in values}
        inputs = [new.get(value) or b.constant([], value.dtype) for value in node.outputs]
        node.become(ops.forwarding_op(len(inputs)), inputs)
        node.control_inputs = []
