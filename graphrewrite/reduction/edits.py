"""The edits that make a model smaller. They keep it well formed, but not its meaning."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import ops
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.errors import EditError
from graphrewrite.execution.staging.interface import interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.calls import Call, CallKind, plain_call
from graphrewrite.ir.core.edits.change_op import cut_to_placeholder
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import delete_all
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value, top_spelling
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of, write_endpoints
from graphrewrite.ir.saved_model.training_state import drop_bookkeeping, init_entries
from graphrewrite.pipeline.base import Guarantee, ModelPass
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.inline_call import Inliner

_MAX_BYPASSED = 50  # How many earlier tensors are searched for one that can stand in.


def nodes_run(model: Model) -> list[Node]:
    """The nodes that the signatures and outputs need: graph by graph, each after its producers."""
    scope = Scope.of(model, interface_of(model).entries.values())
    graphs = (model.graph, *scope.functions)
    return [node for graph in graphs for node in graph.sorted() if node in scope.nodes]


@dataclass(frozen=True, kw_only=True)
class DropObjects(ModelPass):
    """Drops the methods of the loaded object, and what only training needs."""

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, model: Model, ctx: Context) -> None:
        drop_object_graph(model)
        drop_bookkeeping(model, keeping=set(init_entries(model)))


@dataclass(frozen=True, kw_only=True)
class DropUnusedOpDefs(ModelPass):
    """Drops from a MetaGraph's list of ops those that are gone, lest a command still find them."""

    guarantee: ClassVar[Guarantee] = "edit"

    def run(self, model: Model, ctx: Context) -> None:
        if model.kind != "graph_def":
            used = {node.op for graph in model.graphs for node in graph}
            with editing_metadata(model) as meta_graph:
                listed = meta_graph.meta_info_def.stripped_op_list.op
                delete_all(listed, [op for op in listed if op.name not in used])


@dataclass(frozen=True, kw_only=True)
class NodeEdit(ModelPass):
    """An edit of any number of nodes, so that a search can bisect them."""

    guarantee: ClassVar[Guarantee] = "edit"

    places: Sequence[str]
    """Each as `<function>:<node>`, which stays valid in a copy of the model."""

    @classmethod
    def places_in(cls, model: Model) -> list[str]:
        """The nodes that the edit applies to. Neighbours in the list are near in the graph."""
        return [f"{node.graph.name}:{node.name}" for node in cls._candidates(model)]

    def run(self, model: Model, ctx: Context) -> None:
        names = (place.split(":", 1) for place in self.places)
        self._edit([(model.functions[f] if f else model.graph)[node] for f, node in names], ctx)

    @classmethod
    @abc.abstractmethod
    def _candidates(cls, model: Model) -> Iterable[Node]: ...

    @abc.abstractmethod
    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None: ...


class DropOutputs(NodeEdit):
    """Takes tensors out of the model's outputs."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        return {v.node: None for each in endpoints_of(model) for v in each.top.output_values}

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        endpoints = endpoints_of(ctx.model)
        for endpoint in endpoints:
            _drop_outputs(endpoint, set(nodes))
            _fit_inputs(endpoint, [], ctx)
        write_endpoints(ctx.model, endpoints)


class CutNodes(NodeEdit):
    """Removes nodes of the top graph. What they gave is fed, and what they read is an output."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        varying = _computed_from(v.node for e in endpoints_of(model) for v in e.top.input_values)
        return [node for node in _cuttable(model) if node in varying]

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        endpoints, cut = endpoints_of(ctx.model), set(nodes)
        staying = [node for node in self._candidates(ctx.model) if node not in cut]
        needed = [ancestors(v.node for v in each.top.output_values) for each in endpoints]
        shapes = {value: ctx.shape(value) for node in nodes for value in _read_outputs(node)}
        results = {node: _read_outputs(node) or node.outputs[:1] for node in staying}
        dropped = [_drop_outputs(endpoint, cut) for endpoint in endpoints]
        for node in nodes:
            for other in node.control_consumers:
                other.remove_control_inputs([node])
        read = [value for value in shapes if not cut.issuperset(value.consumers)]
        fed = [cut_to_placeholder(value, shapes[value]) for value in read]
        for endpoint, before, free_keys in zip(endpoints, needed, dropped, strict=True):
            still_run = set(ancestors(value.node for value in endpoint.top.output_values))
            for node in reversed(staying):
                if node in before and node not in still_run:
                    for value in results[node]:
                        _add(endpoint, "output", value, free_keys, ctx)
                    still_run.update(ancestors([node]))
            _fit_inputs(endpoint, fed, ctx)
        write_endpoints(ctx.model, endpoints)


class CutOtherNodes(CutNodes):
    """Also cuts at the floats that do not come from the inputs, such as computed weights."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        varying = set(super()._candidates(model))
        return [
            node
            for node in _cuttable(model)
            if node not in varying and (dtype := node.outputs[0].dtype) and dtype.is_floating
        ]


class BypassNodes(NodeEdit):
    """Has the readers of a node read an earlier tensor of the same type and shape."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        ctx = Context(model)
        return [node for node in nodes_run(model) if any(_stand_ins(node, ctx))]

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        for value, earlier in [pair for node in reversed(nodes) for pair in _stand_ins(node, ctx)]:
            for reader, index in value.uses:
                reader.set_input(index, earlier)


class DropControlEdges(NodeEdit):
    """Stops waiting for nodes, unless that is what puts a node into a TF1 loop or branch."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        regions = V1Regions(model.graph)
        return [n for n in nodes_run(model) if n.control_consumers and not regions.encloses(n)]

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        for node in nodes:
            if isinstance(function := node.graph, Function):
                function.control_outputs = [n for n in function.control_outputs if n is not node]
            for other in node.control_consumers:
                other.remove_control_inputs([node])


class InlineCalls(NodeEdit):
    """Inlines some calls, where the failure needs others to stay."""

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        return filter(plain_call, nodes_run(model))

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        inliner = Inliner(ctx.model)
        for call in filter(None, (plain_call(node) for node in nodes if not node.is_removed)):
            inliner.inline(call)


class CallLastFunction(NodeEdit):
    """Turns a loop into one call of its body, and a conditional into one of its last branch."""

    _INDEX: ClassVar[int] = -1

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        return [node for node in nodes_run(model) if Call.of(node) and not plain_call(node)]

    def _edit(self, nodes: Sequence[Node], ctx: Context) -> None:
        for call in filter(None, map(Call.of, nodes)):
            function = call.functions[self._INDEX]
            attrs = {"f": function.name, "Tout": [value.dtype for value in function.results]}
            call.node.become("StatefulPartitionedCall", call.operands, attrs=attrs)


class CallFirstBranch(CallLastFunction):
    """Turns a conditional into a call of its first branch."""

    _INDEX = 0

    @classmethod
    def _candidates(cls, model: Model) -> Iterable[Node]:
        calls = filter(None, map(Call.of, super()._candidates(model)))
        return [call.node for call in calls if call.kind is not CallKind.WHILE]


def _computed_from(nodes: Iterable[Node]) -> Container[Node]:
    """The nodes that depend on the elements of others. A size that is fed would rarely fit."""
    return ancestors(
        nodes, lambda node: (n for n in node.consumers if n.op not in ops.SHAPE_READERS)
    )


def _read_outputs(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.use_count]


def _cuttable(model: Model) -> Iterator[Node]:
    """The nodes of the top graph whose results could as well be fed or fetched."""
    regions = V1Regions(model.graph)
    for node in nodes_run(model):
        values = [*node.outputs[:1], *_read_outputs(node)]
        if node.graph is model.graph and node.inputs and values and not node.can_be_fed:
            are_arrays = all(v.dtype and v.dtype.numpy is not None and not v.is_ref for v in values)
            if are_arrays and not regions.encloses(node) and node.op not in ops.SWITCHES:
                yield node


def _drop_outputs(endpoint: Endpoint, nodes: Container[Node]) -> list[str]:
    outputs = endpoint.top.outputs
    keys = [key for key in outputs if any(value.node in nodes for value in outputs[key].values)]
    for key in keys:
        del outputs[key]
    return keys


def _fit_inputs(endpoint: Endpoint, new: Sequence[Value], ctx: Context) -> None:
    """Leaves the inputs, old and new, that the outputs need."""
    io = endpoint.top
    if not io.outputs:
        raise EditError(f"{endpoint} would have no output")
    needed = ancestors(value.node for value in io.output_values)
    unused = [k for k, each in io.inputs.items() if all(v.node not in needed for v in each.values)]
    for key in unused:
        del io.inputs[key]
    for value in new:
        if value.node in needed:
            _add(endpoint, "input", value, unused, ctx)


def _add(endpoint: Endpoint, role: str, value: Value, free_keys: list[str], ctx: Context) -> None:
    """Old keys are used again, since a command may feed and fetch by them."""
    tensors = endpoint.top.inputs if role == "input" else endpoint.top.outputs
    keys = itertools.chain(free_keys, (f"{role}_{number}" for number in itertools.count()))
    key = next(key for key in keys if key not in tensors) if endpoint.key else top_spelling(value)
    tensors[key] = IOTensor.of(value, ctx.shape(value))


def _stand_ins(node: Node, ctx: Context) -> Iterator[tuple[Value, Value]]:
    """For each output, the nearest earlier tensor that its readers would accept."""
    if node.op in ops.V1_CONTROL_FLOW or node.can_be_fed:
        return
    earlier = list(node.inputs)
    for value in earlier:
        if len(earlier) < _MAX_BYPASSED and value.node.op not in ops.V1_CONTROL_FLOW:
            earlier += [each for each in value.node.inputs if each not in earlier]
    earlier.sort(key=lambda value: value.node.op in ("Const", "ReadVariableOp"))
    for value in _read_outputs(node):
        dtype, shape = value.dtype, ctx.shape(value)
        # Without its counter, a loop would never end.
        is_counter = dtype and dtype.is_integer and not shape.rank and node.op != "Identity"
        alike = (each for each in earlier if each.dtype == dtype and ctx.shape(each) == shape)
        if not is_counter and (found := next(alike, None)):
            yield value, found
