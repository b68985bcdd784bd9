"""Replaces arithmetic on shapes with what shape analysis knows of its results."""

from __future__ import annotations

import numpy as np

from graphrewrite.analysis.control_deps import ControlDeps
from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.errors import EditError
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ops import SHAPE_READERS
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.const_eval.evaluator import replace_with_constants
from graphrewrite.transforms.const_eval.foldable import FoldBlockers, is_computed


def fold_static_shapes(model: Model, ctx: Context, *, trust_batch_size: bool) -> None:
    """Folds the dimensions that are known, and gives Reshapes constant targets."""
    graphs = [graph for graph in model.graphs if any(graph.find(*SHAPE_READERS))]
    if not graphs:
        return
    shapes = Shapes(model, trust_batch_size=trust_batch_size)
    control_deps = ControlDeps(Effects.of(model))
    # The analysis knows the model as it is now, so every question comes before the first edit.
    results = {node: found for graph in graphs for node, found in _known(graph, shapes).items()}
    reshapes = [node for graph in graphs for node in graph.find("Reshape") if node not in results]
    targets = {node: target for node in reshapes if (target := _open_target(node, shapes))}
    for node, tensors in results.items():
        if not node.is_removed:
            with ctx.attempt(node):
                _fold(node, tensors, control_deps, ctx)
    for node, target in targets.items():
        if not node.is_removed:
            old = node.inputs[1]
            node.set_input(1, _constant_for(old, target, node, control_deps))
            node.graph.remove_unused([old.node])
            ctx.count("shapes folded")


def _known(graph: Graph, shapes: Shapes) -> dict[Node, list[Tensor | None]]:
    """The nodes of which some outputs are known, producers first."""
    blockers = FoldBlockers(graph)
    found = {}
    for node in graph.sorted():
        tensors = [_tensor(value, shapes) for value in node.outputs]
        if any(tensors) and is_computed(node) and not blockers.of(node):
            found[node] = tensors
    return found


def _tensor(value: Value, shapes: Shapes) -> Tensor | None:
    elements = shapes.elements(value)
    if elements is None or None in elements:
        return None
    dims = [size or 0 for size in shapes.of(value).dims or ()]
    return _if_it_fits(np.array(elements, np.int64).reshape(dims), value.dtype)


def _open_target(reshape: Node, shapes: Shapes) -> Tensor | None:
    """The target shape with -1 for its one unknown size, which a Reshape can work out itself."""
    if len(reshape.inputs) != 2 or shapes.of(reshape.inputs[1]).rank != 1:
        return None
    sizes = shapes.elements(reshape.inputs[1]) or ()
    if sizes.count(None) != 1 or any(size is not None and size <= 0 for size in sizes):
        return None
    return _if_it_fits([size or -1 for size in sizes], reshape.inputs[1].dtype)


def _if_it_fits(sizes: object, dtype: DType | None) -> Tensor | None:
    try:
        return Tensor(sizes, dtype)
    except EditError:
        return None


def _fold(
    node: Node, tensors: list[Tensor | None], control_deps: ControlDeps, ctx: Context
) -> None:
    if all(tensors):
        unread = [value for value in node.inputs if not value.constant]
        after = _still_to_wait_for(unread, control_deps)
        replace_with_constants(node, [*filter(None, tensors)], ignoring=unread, after=after)
        ctx.count("shapes folded")
        return
    for value, tensor in zip(node.outputs, tensors, strict=True):
        if tensor and value.use_count:
            value.redirect(_constant_for(value, tensor, node, control_deps))
            ctx.count("shapes folded")
    node.graph.remove_unused([node])


def _constant_for(value: Value, tensor: Tensor, anchor: Node, control_deps: ControlDeps) -> Value:
    constant = Builder(anchor).constant(tensor, name="shape")
    constant.node.add_control_inputs(_still_to_wait_for([value], control_deps))
    return constant


def _still_to_wait_for(values: list[Value], control_deps: ControlDeps) -> list[Node]:
    """What keeps the effects behind `values` running, and a constant in their branch or loop."""
    ordered = [value for value in values if control_deps.on(value.node)]
    return ordered[0].node.graph.control_edges_for(ordered) if ordered else []
