from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite.analysis.shapes import Shapes
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.edits.change_op import cut_to_placeholder
from graphrewrite.ir.edits.recorded_shapes import Downstream, declare_shape
from graphrewrite.ir.edits.specialize_calls import loses_gradient
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of, write_endpoints
from graphrewrite.ir.types import op_families
from graphrewrite.ir.types.shapes import Shape, are_compatible, completed
from graphrewrite.passes.interface._baked_in_sizes import HardCoding
from graphrewrite.passes.interface._shared import (
    check_nobody_computes,
    find_inputs,
    keys_feeding,
)
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context


@dataclass(frozen=True, kw_only=True)
class SetInputShapes(ModelPass):
    """Pins or frees the dimensions of inputs.

    An input is named as for `bind_inputs`. The shapes of outputs, and those recorded in every
    function on the way, are inferred anew. The loaded object's methods keep the old shapes.

    An exporter writes the sizes that it knows into constants, and those stay. So the pass warns
    about a Reshape, a loop and the like that hard-codes an old size, and refuses a shape that some
    op would reject. `free_batch` rewrites a hard-coded batch size.

    Options:
        shapes: A shape for each input, as in `{'x': [None, 224, 224, 3]}`. None or -1 is a free
            dimension, and None for a shape frees the rank.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    shapes: Mapping[str, Sequence[int | None] | None]

    def run(self, model: Model, ctx: Context) -> None:
        change_input_shapes(self._wanted(model, endpoints_of(model)), ctx, finds_old_sizes=True)

    def _wanted(self, model: Model, endpoints: Sequence[Endpoint]) -> dict[Value, Shape]:
        wanted: dict[Value, Shape] = {}
        for name, dims in self.shapes.items():
            if any(size is not None and not -1 <= size < 2**63 for size in dims or ()):
                raise UsageError(f"The shape of '{name}' takes sizes and None, not {dims}.")
            for value in find_inputs(model, endpoints, name):
                shape = Shape(dims)
                if wanted.setdefault(value, shape) != shape:
                    raise UsageError(f"{value.name} is given two shapes.")
                default = (
                    value.node.inputs[0] if value.node.op == "PlaceholderWithDefault" else None
                )
                if default and not are_compatible(default.shape, shape):
                    raise UsageError(f"The default of '{name}' has the shape {default.shape}.")
        return wanted


def change_input_shapes(
    wanted: Mapping[Value, Shape], ctx: Context, *, finds_old_sizes: bool
) -> None:
    """Declares new shapes for inputs, and records anew the shapes of all that depends on them.

    With `finds_old_sizes`, it warns of the nodes that seem to hard-code an old size.
    """
    model = ctx.model
    endpoints = endpoints_of(model)
    check_nobody_computes(
        (v for v in wanted if v.node.op not in op_families.PLACEHOLDERS), endpoints
    )
    fed = {e: keys for e in endpoints if (keys := keys_feeding(e, wanted))}
    changes = [(value.shape, shape) for value, shape in wanted.items()]
    changes += [(e.top.inputs[k].shape, wanted[v]) for e in fed for k, v in fed[e].items()]
    if all(old == new for old, new in changes):
        return
    # Where sizes are only pinned, all that the model records is still true.
    only_pins = all(completed(old, by=new) == new for old, new in changes)
    only_pins &= all(value.node.op in op_families.PLACEHOLDERS for value in wanted)
    hard_coding = HardCoding(model, changes) if finds_old_sizes and not only_pins else None

    downstream = Downstream(_declare(wanted, fed))
    if not only_pins:
        downstream.forget_list_elements()
    _warn_of_functions(downstream, ctx, only_pins=only_pins)
    write_endpoints(model, fed)
    shapes = Shapes(model, trust_batch_size=True)
    branches_fit = _check_accepted(downstream, shapes, ctx)

    def updated(value: Value, old: Shape, *, is_usable: bool = True) -> Shape:
        inferred = shapes.of(value) if is_usable else Shape()
        return completed(inferred, by=old) if only_pins else inferred

    if hard_coding:
        hard_coding.warn(downstream, shapes, ctx)
    downstream.record(
        lambda region, value, old: updated(
            value, old, is_usable=branches_fit or not region.is_conditional
        )
    )
    _update_outputs(set(downstream.regions[model.graph].nodes), updated, ctx)


def _declare(
    wanted: Mapping[Value, Shape], fed: Mapping[Endpoint, Mapping[str, Value]]
) -> list[Value]:
    """Gives the inputs their shapes, and returns them."""
    inputs = []
    for endpoint, keys in fed.items():
        for key, value in keys.items():
            endpoint.top.inputs[key].shape = wanted[value]
    for value, shape in wanted.items():
        is_placeholder = value.node.op in op_families.PLACEHOLDERS
        inputs.append(value if is_placeholder else cut_to_placeholder(value, shape))
        declare_shape(inputs[-1], shape)
        for endpoint in fed:
            endpoint.top.follow(value, inputs[-1])
    return inputs


def _warn_of_functions(downstream: Downstream, ctx: Context, *, only_pins: bool) -> None:
    functions = ctx.model.functions
    for region in downstream.regions.values():
        if region.origin in functions and loses_gradient(functions[region.origin]):
            ctx.warn(f"In the signatures, '{region.origin}' loses its custom gradient.")
    for node in () if only_pins else downstream.unentered:
        ctx.warn(f"The function of the {node.op} '{node.name}' still records the old shapes.")


def _check_accepted(downstream: Downstream, shapes: Shapes, ctx: Context) -> bool:
    """Refuses shapes with which the model would not load. Says if all branches take them too."""
    branches_fit = True
    for region in downstream.regions.values():
        for node in region.nodes:
            # A shape function is asked without references, and so rejects any op that takes one.
            if not any(v.is_ref for v in node.inputs) and (reason := shapes.rejection(node)):
                problem = f"The {node.op} '{node.name}' does not fit the new shapes: {reason}"
                if not region.is_conditional:
                    is_reshape = node.op == "Reshape"
                    raise UsageError(problem + " It hard-codes the old size." * is_reshape)
                ctx.warn(f"{problem} The model fails when it takes that branch.")
                branches_fit = False
    return branches_fit


def _update_outputs(
    changed: Container[Node], updated: Callable[[Value, Shape], Shape], ctx: Context
) -> None:
    new: dict[Endpoint, dict[str, Shape]] = {}
    for endpoint in endpoints_of(ctx.model):
        for key, terminal in endpoint.top.outputs.items() if endpoint.key else ():
            if not any(value.node in changed for value in terminal.values):
                continue
            if not terminal.is_dense:
                ctx.warn(f"The output '{key}' of {endpoint} is not dense, and keeps its old shape.")
            elif (shape := updated(terminal.values[0], terminal.shape)) != terminal.shape:
                new.setdefault(endpoint, {})[key] = shape
    for endpoint, shapes in new.items():
        for key, shape in shapes.items():
            endpoint.top.outputs[key].shape = shape
    write_endpoints(ctx.model, new)
