"""Declares new shapes for inputs, and records anew the shapes of all that depends on them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from graphrewrite import ops
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.analysis.shapes.rules import MAX_ELEMENTS
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.edits.change_op import cut_to_placeholder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.interprocedural.recorded_shapes import Downstream, declare_shape
from graphrewrite.ir.interprocedural.specialize_calls import loses_gradient
from graphrewrite.ir.object_graph import structures
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of, write_endpoints
from graphrewrite.ir.types.shapes import Shape, completed
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.input_shapes.baked_in_sizes import Meanings, update_baked_in_sizes
from graphrewrite.transforms.input_shapes.changed_axes import (
    Changes,
    changed_positions,
    infer,
    nodes_run,
)

# Strides and skip connections allow only some sizes, so one that is rejected proves nothing.
_OTHER_SIZES: list[Callable[[int], int]] = [
    lambda size: size * 2,
    lambda size: size + 32,
    lambda size: size - 1 if size > 2 else size + 1,
]


def change_input_shapes(
    wanted: Mapping[Value, Shape],
    ctx: Context,
    *,
    constants: Meanings = None,
    has_baked_in_sizes: bool = True,
) -> None:
    """Refuses shapes that the model would reject, or might answer wrongly."""
    fed = {
        endpoint: tensors
        for endpoint in endpoints_of(ctx.model)
        if (tensors := [t for t in endpoint.top.inputs.values() if t.values[0] in wanted])
    }
    listed = [tensor for tensors in fed.values() for tensor in tensors]
    pairs = [(value.shape, shape) for value, shape in wanted.items()]
    pairs += [(tensor.shape, wanted[tensor.values[0]]) for tensor in listed]
    if all(old == new for old, new in pairs):
        return
    # Where sizes are only pinned, all that the model records is still true.
    only_pins = all(completed(old, by=new) == new for old, new in pairs)
    only_pins &= all(value.node.op in ops.PLACEHOLDERS for value in wanted)
    old_shapes = {value: value.shape for value in wanted}
    for tensor in listed:
        (value,) = tensor.values
        old_shapes[value] = completed(old_shapes[value], by=tensor.shape)
        tensor.shape = wanted[value]
    changes: dict[Value, tuple[Shape, Shape]] = {}
    for value, shape in wanted.items():
        is_placeholder = value.node.op in ops.PLACEHOLDERS
        placeholder = value if is_placeholder else cut_to_placeholder(value, shape)
        declare_shape(placeholder, shape)
        changes[placeholder] = old_shapes[value], shape
        for endpoint in fed:
            endpoint.top.follow(value, placeholder)
    write_endpoints(ctx.model, fed)

    downstream = _downstream(changes, ctx)
    if has_baked_in_sizes and any(changed_positions(*pair) for pair in changes.values()):
        if update_baked_in_sizes(changes, downstream, constants, ctx):
            downstream = Downstream(changes)
        _check_takes_other_sizes(changes, downstream, ctx)
    _record(downstream, ctx, only_pins=only_pins)


def may_set_sizes(value: Value, shape: Shape) -> bool:
    """Whether an exporter may have known a tensor's elements, and inferred shapes from them."""

    def sources(node: Node) -> list[Node]:
        return [] if node.op in ops.SHAPE_READERS else [v.node for v in node.inputs]

    is_small = shape.size is not None and shape.size <= MAX_ELEMENTS
    nodes = ancestors([value.node], sources) if is_small else ()
    return is_small and not any(node.op in ops.PLACEHOLDERS for node in nodes)


def derive_shapes_again(values: Iterable[Value], ctx: Context, *, only_pins: bool) -> None:
    """Records the shapes after tensors whose values changed; with `only_pins`, only narrowed."""
    if values := list(values):
        _record(_downstream(values, ctx), ctx, only_pins=only_pins)


def _downstream(values: Iterable[Value], ctx: Context) -> Downstream:
    downstream, functions = Downstream(values), ctx.model.functions
    for region in downstream.regions.values():
        if region.origin in functions and loses_gradient(functions[region.origin]):
            ctx.warn(f"In the signatures, '{region.origin}' loses its custom gradient.")
    return downstream


def _record(downstream: Downstream, ctx: Context, *, only_pins: bool) -> None:
    if not only_pins:
        downstream.forget_list_elements()
    shapes = infer(ctx.model)
    for _, problem in _rejections(downstream, shapes):
        raise UsageError(problem)
    in_branches = list(_rejections(downstream, shapes, in_branches=True))
    for _, problem in in_branches:
        ctx.warn(f"{problem} The model fails when it takes that branch.")

    def updated(value: Value, old: Shape, *, is_usable: bool = True) -> Shape:
        inferred = shapes.of(value) if is_usable else Shape()
        return completed(inferred, by=old) if only_pins else inferred

    downstream.record(
        lambda region, value, old: updated(
            value, old, is_usable=not (in_branches and region.is_conditional)
        )
    )
    changed = set(downstream.regions[ctx.model.graph].nodes)
    _update_outputs(changed, updated, ctx, only_pins=only_pins)


def _rejections(
    downstream: Downstream, shapes: Shapes, *, in_branches: bool = False
) -> Iterator[tuple[Node, str]]:
    for region in downstream.regions.values():
        for node in region.nodes if region.is_conditional == in_branches else ():
            # A shape function is asked without references, and so rejects any op that takes one.
            if not any(v.is_ref for v in node.inputs) and (reason := shapes.rejection(node)):
                yield node, f"The {node.op} '{node.name}' does not fit the new shapes: {reason}"


def _check_takes_other_sizes(changes: Changes, downstream: Downstream, ctx: Context) -> None:
    """An unknown size fits anything, so some are tried: weights may allow only the old one."""

    def trial(old: Shape, new: Shape, other: Callable[[int], int], with_last: bool) -> Shape:
        if old.dims is None or new.dims is None:
            return completed(new, by=old)
        freed = [i for i in changed_positions(old, new) if new.dims[i] is None]
        sizes = {i: other(old.dims[i] or 0) for i in freed}
        if not with_last and len(freed) > 1 and freed[-1] == len(old.dims) - 1:
            sizes[freed[-1]] = old.dims[-1] or 0  # Features are often freed along with the rest.
        return Shape(sizes.get(i, size) for i, size in enumerate(new.dims))

    trials = {
        tuple(trial(*pair, other, with_last) for pair in changes.values()): None
        for with_last in (False, True)
        for other in _OTHER_SIZES
    }
    problems, run = [], nodes_run(ctx.model, only_data=True)
    for shapes in trials:
        inferred = infer(ctx.model, dict(zip(changes, shapes, strict=True)))
        rejections = (text for node, text in _rejections(downstream, inferred) if node in run)
        if not (problem := next(rejections, None)):
            return
        problems.append(f"With {', '.join(map(str, dict.fromkeys(shapes)))}: {problem}")
    if len(problems) > 1:  # Otherwise no size is free, and the shapes are checked as they are.
        raise UsageError(f"The model takes no other size that was tried. {problems[0]}")


def _update_outputs(
    changed: Container[Node],
    updated: Callable[[Value, Shape], Shape],
    ctx: Context,
    *,
    only_pins: bool,
) -> None:
    edited: dict[Endpoint, None] = {}
    for endpoint in endpoints_of(ctx.model):
        for tensor in endpoint.top.outputs.values() if endpoint.key else ():
            if not any(value.node in changed for value in tensor.values):
                continue
            if not tensor.is_dense:
                if not only_pins:
                    _forget_sizes(tensor)
                    edited[endpoint] = None
            elif (shape := updated(tensor.values[0], tensor.shape)) != tensor.shape:
                tensor.shape, edited[endpoint] = shape, None
    write_endpoints(ctx.model, edited)


def _forget_sizes(tensor: IOTensor) -> None:
    """Clears the declared sizes of a sparse or ragged tensor, which depend on its data."""
    info = tensor.stored = copy.copy(tensor.stored)
    assert info is not None
    state = structures.leaves(info.composite_tensor.type_spec.type_state)
    for shape in (info.tensor_shape, *(leaf.tensor_shape_value for _, leaf in state)):
        for dim in shape.dim:
            dim.size = -1
