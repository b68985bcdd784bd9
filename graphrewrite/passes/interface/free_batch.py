from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    DType,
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
from graphrewrite.analysis.effects import Effects, may_write
from graphrewrite.ir.core.edits.change_op import cut_to_placeholder
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.saved_model.resources import nodes_needed, resource_uses
from graphrewrite.ir.types.shapes import completed
from graphrewrite.passes.interface._batch_axes import BatchAxes
from graphrewrite.passes.interface._shared import find_inputs
from graphrewrite.transforms.control_edges import move_waiters
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.inline_call import inline_readers
from graphrewrite.transforms.input_shapes.change_shapes import change_input_shapes


@dataclass(frozen=True, kw_only=True)
class FreeBatch(ModelPass):
    """Makes a model that was exported for one batch size take any.

    Each row of the result is what the original gives for that row. Where every op provably keeps
    the rows apart, the sizes that the exporter wrote into Reshape, Slice and the like are
    rewritten. Otherwise a model that was exported for one row runs once for each, in a loop, and
    all rows must give the same shape. One that was exported for more is refused, with the op that
    may mix them.

    No output changes its rank, so one that is computed from the batch but has no axis for it is
    refused. So is a model that stores its rows in a variable or a table. An output that depends on
    no batched input stays as it is, with a warning. The signatures lose any custom gradients.

    Options:
        inputs: The inputs whose first axis is the batch, named as for `bind_inputs`. By default,
            all but scalars, of each signature that has no free batch yet.
        independent_rows: Says that no row depends on another, where that cannot be proved, as in a
            recurrent layer. Each row then runs as a batch of copies of itself.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    inputs: Sequence[str] = ()
    independent_rows: bool = False

    def run(self, model: Model, ctx: Context) -> None:
        shapes = self._batched_inputs(model)
        if not shapes:
            return ctx.skip(model.graph, "no input has a fixed batch size")
        sizes = {dims[0] for dims in shapes.values()}
        if len(sizes) > 1 or not (old_size := sizes.pop()):
            listed = ", ".join(f"{value.node.name} {Shape(dims)}" for value, dims in shapes.items())
            raise UsageError(
                f"The inputs do not share one fixed batch size: {listed}. Name those that have "
                "the batch with `inputs`."
            )
        shapes = {_as_placeholder(value, Shape(dims)): dims for value, dims in shapes.items()}
        inline_readers(shapes, ctx)
        _check_keeps_no_rows(list(shapes), ctx)
        _free_outputs(list(shapes), old_size, ctx, may_map=old_size == 1 or self.independent_rows)
        freed = {value: Shape([None, *dims[1:]]) for value, dims in shapes.items()}
        return change_input_shapes(freed, ctx, has_baked_in_sizes=False)

    def _batched_inputs(self, model: Model) -> dict[Value, tuple[int | None, ...]]:
        endpoints = endpoints_of(model)
        named = [value for name in self.inputs for value in find_inputs(model, endpoints, name)]
        found: dict[Value, tuple[int | None, ...]] = {}
        for endpoint in endpoints:
            tensors = [tensor for tensor in endpoint.top.inputs.values() if tensor.is_dense]
            own = {t.values[0]: completed(t.values[0].shape, by=t.shape).dims for t in tensors}
            if named:
                found |= {value: dims or (None,) for value, dims in own.items() if value in named}
            elif all(dims[0] is not None for dims in own.values() if dims):
                found |= {value: dims for value, dims in own.items() if dims}
        return found


@dataclass(frozen=True)
class _Output:
    """One input of an Identity or IdentityN that has the name of an output."""

    key: str
    carrier: Node
    index: int
    shape: Shape

    @property
    def value(self) -> Value:
        return self.carrier.inputs[self.index]

    def has_rows(self, old_size: int) -> bool:
        return (self.shape.dims or ())[:1] == (old_size,)


def _as_placeholder(value: Value, shape: Shape) -> Value:
    return value if value.node.op == "Placeholder" else cut_to_placeholder(value, shape)


def _check_keeps_no_rows(inputs: Sequence[Value], ctx: Context) -> None:
    """State has room for the old batch only, and would pass from one row to the next."""
    outputs = [value for e in endpoints_of(ctx.model) for value in e.top.output_values]
    needed = nodes_needed(outputs, [n for n in ctx.model.graph if n.is_pinned and not n.outputs])
    dependent = ancestors((value.node for value in inputs), lambda node: node.consumers)
    effects = Effects.of(ctx.model)
    for use in resource_uses(node for node in dependent if node in needed):
        is_state = use.resource.op in ops.VARIABLES | ops.TABLES
        if is_state and may_write(use.node, effects):
            raise UsageError(
                f"The {use.node.op} '{use.node.name}' updates '{use.resource.name}' from the "
                "batch, so the model has state for the old batch size."
            )


def _free_outputs(inputs: Sequence[Value], old_size: int, ctx: Context, *, may_map: bool) -> None:
    _mention_outputs_without_rows(inputs, ctx)
    groups = _carry_outputs(inputs, ctx)
    needed = ancestors(output.carrier for group in groups for output in group)
    axes = BatchAxes((n for n in ctx.model.graph.sorted() if n in needed), inputs, old_size, ctx)
    for group in groups:
        causes = (_first_unproven(output, axes, old_size) for output in group)
        unproven = next(filter(None, causes), None)
        if not unproven:
            ctx.count("outputs rewritten", len(group))
            continue
        cause = f"The {unproven.op} '{unproven.name}' may mix the rows of a batch"
        for output in (each for each in group if not each.has_rows(old_size)):
            own = _first_unproven(output, axes, old_size) or unproven
            raise UsageError(
                f"The output '{output.key}' is {output.shape}: after the {own.op} '{own.name}', "
                "its first axis is not known to be the batch, and it would need a new one. Leave "
                "it out with extract, or return it with a batch axis."
            )
        if not may_map:
            raise UsageError(
                f"{cause}, so each row alone may give other answers. If no row depends on another, "
                "say so with `independent_rows=True`."
            )
        _map_over_rows(group, inputs, old_size, ctx)
        ctx.count("outputs mapped over the batch", len(group))
        ctx.warn(
            f"{cause}, so the model now runs once for each row. A larger batch will not be faster."
        )
    remove_dead_code(ctx.model)
    axes.apply()
    remove_dead_code(ctx.model)


def _mention_outputs_without_rows(inputs: Sequence[Value], ctx: Context) -> None:
    dependent = ancestors((value.node for value in inputs), lambda node: node.consumers)
    for endpoint in endpoints_of(ctx.model):
        if any(value in inputs for value in endpoint.top.input_values):
            for key, tensor in endpoint.top.outputs.items():
                if not any(value.source.node in dependent for value in tensor.values):
                    ctx.warn(
                        f"The output '{key}' does not depend on the batch, and keeps its shape. "
                        "TensorFlow Serving needs a row for each in every output, both to batch "
                        "and for REST's row format."
                    )


def _carry_outputs(inputs: Sequence[Value], ctx: Context) -> list[list[_Output]]:
    """The outputs that are computed from `inputs`, grouped by the endpoints that return them."""
    sources = {value.node for value in inputs}
    dependent = ancestors(sources, lambda node: node.consumers)
    waiting = set(ancestors(sources, lambda node: node.users)) - sources
    returned_by: dict[Value, dict[Endpoint, None]] = {}
    shapes: dict[Value, Shape] = {}
    keys: dict[Value, str] = {}
    carriers: dict[Node, None] = {}
    for endpoint in endpoints_of(ctx.model):
        for key, tensor in endpoint.top.outputs.items():
            for value in (value for value in tensor.values if value.node in waiting):
                if value.source.node in dependent:
                    if not tensor.is_dense:
                        raise UsageError(f"The output '{key}' of {endpoint} is not a dense tensor.")
                    returned_by.setdefault(value, {})[endpoint] = None
                    keys[value] = key
                    shapes[value] = completed(
                        ctx.shape(value, trust_batch_size=True), by=tensor.shape
                    )
                if value in returned_by or value.source is not value:
                    carriers[value.node] = None
    for node in carriers:
        # The other outputs must not keep alive what only runs on the old batch.
        others = {
            value.index: value.source if value.source.node not in dependent else None
            for value in node.outputs
            if value not in returned_by
        }
        _become_carrier(node, others)
    groups: dict[tuple[Endpoint, ...], list[_Output]] = {}
    for value, endpoints in returned_by.items():
        output = _Output(keys[value], value.node, value.index, shapes[value])
        groups.setdefault(tuple(endpoints), []).append(output)
    return list(groups.values())


def _become_carrier(node: Node, others: Mapping[int, Value | None]) -> None:
    """Moves the node's users to a copy, and makes it an Identity whose inputs can be changed.

    `others` has what to return in place of some outputs; None for one that nobody asks for.
    """
    b, copy = Builder(node), node.graph.copy([node])[node]
    for ours, theirs in zip(node.outputs, copy.outputs, strict=True):
        ours.redirect(theirs)
    move_waiters(node, [copy])
    values = [others.get(v.index, v) or b.constant([], v.dtype) for v in copy.outputs]
    node.become("IdentityN" if len(values) > 1 else "Identity", values)
    node.control_inputs = []


def _first_unproven(output: _Output, axes: BatchAxes, old_size: int) -> Node | None:
    """The node that keeps an output from being rewritten, if any."""
    node, batched = output.value.node, axes.batched.get(output.value)
    if node in axes.mixed_by:
        return axes.mixed_by[node]
    dims = output.shape.dims
    # Where the one row has lost its axis, more rows would run together in another.
    if batched and dims and (old_size > 1 or dims[batched.axis] == 1):
        return None
    return output.value.source.node


def _map_over_rows(
    outputs: Sequence[_Output], inputs: Sequence[Value], old_size: int, ctx: Context
) -> None:
    function, operands, waits = _outline([output.value for output in outputs], inputs, ctx)
    b = Builder(outputs[0].carrier)
    batch = b.GatherV2(b.Shape(next(value for value in operands if value in inputs)), 0, 0)

    def element_shape(output: _Output) -> Value:
        dims = output.shape.dims
        sizes = -1 if dims is None else [size or -1 for size in dims[1:]]
        return b.constant(sizes, DType.INT32)

    def step(b: Builder, count: Value, limit: Value, row: Value, *lists: Value) -> list[Value]:
        copies = b.Fill([old_size], row)
        fed = [b.GatherV2(value, copies, 0) if value in inputs else value for value in operands]
        results = [b.GatherV2(result, 0, 0) for result in b.call(function, *fed)]
        written = [
            b.TensorListSetItem(each, row, y) for each, y in zip(lists, results, strict=True)
        ]
        return [b.AddV2(count, 1), limit, b.AddV2(row, 1), *written]

    shapes = list(map(element_shape, outputs))
    empty = [
        b.TensorListReserve(shape, batch, element_dtype=output.value.dtype)
        for output, shape in zip(outputs, shapes, strict=True)
    ]
    # tf2onnx takes the first two variables of any loop for the counter and its limit.
    count, _, _, *lists = b.while_loop(
        lambda b, count, limit, row, *_: b.Less(row, batch),
        step,
        [0, -1, 0, *empty],
        name="for_each_row",
        output_shapes=[[]] * (3 + len(outputs)),
    )
    count.node.add_control_inputs(waits)
    for output, shape, filled in zip(outputs, shapes, lists, strict=True):
        stacked = b.TensorListStack(filled, shape, element_dtype=output.value.dtype)
        output.carrier.set_input(output.index, stacked)


def _outline(
    results: Sequence[Value], inputs: Sequence[Value], ctx: Context
) -> tuple[Function, list[Value], list[Node]]:
    """A function with what must run for each row, its operands, and what its call waits for."""
    graph, effects = ctx.model.graph, Effects.of(ctx.model)
    needed = ancestors(value.node for value in results)
    sources = [value.node for value in inputs]
    # TF1 control flow cannot be cut in two.
    repeated = [n for n in needed if may_write(n, effects) or n.op in ops.V1_CONTROL_FLOW]
    inside = set(ancestors([*sources, *repeated], lambda node: node.users)) & set(needed)
    nodes = [node for node in graph.sorted() if node in inside and not node.can_be_fed]
    inside = set(nodes)
    read = (*(value for node in nodes for value in node.inputs), *results)
    operands = list(dict.fromkeys(value for value in read if value.node not in inside))
    waits = list(dict.fromkeys(c for node in nodes for c in node.control_inputs if c not in inside))
    operands += [value for value in inputs if value.node in waits and value not in operands]

    function = ctx.model.functions.add("one_batch")
    arguments = {value: function.add_argument(value) for value in operands}
    copies = function.copy(nodes, values=arguments, controls=dict.fromkeys(waits, ()))
    for value in results:
        function.add_result(arguments.get(value) or copies[value.node].outputs[value.index])
    return function, operands, waits
