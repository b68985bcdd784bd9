"""Chooses the nodes that go into each BatchFunction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from graphrewrite import Call, Context, DType, Node, Value, ancestors, ops
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.ir.core.node import producers
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.saved_model.resources import nodes_needed
from graphrewrite.ir.types.shapes import Shape, completed
from graphrewrite.transforms.batch_rows.roles import Shared, Traced, Unproven
from graphrewrite.transforms.batch_rows.trace import Tracer, batch_of

_PRODUCTS = ops.CONTRACTIONS | {"BlockLSTM", "BlockLSTMV2", "GRUBlockCell", "LSTMBlockCell"}
"""What gains from a larger batch."""


@dataclass(frozen=True)
class Region:
    """Nodes that keep the rows of a batch apart. No path leaves them and comes back."""

    nodes: Set[Node]
    inputs: Sequence[Value]
    results: Sequence[Node]
    """The nodes that are read outside. What they return has the batch first."""
    staying: Set[Node]
    """The nodes that are computed outside too, since what is read there cannot be split."""


def needed_by(endpoint: Endpoint) -> Set[Node]:
    return nodes_needed(endpoint.top.output_values, fed=endpoint.top.input_values)


def with_callees(nodes: Iterable[Node]) -> Set[Node]:
    """Some nodes, and those of the functions that they call."""

    def bodies(node: Node) -> list[Node]:
        call = Call.of(node)
        return [inner for function in call.functions for inner in function] if call else []

    return ancestors(nodes, bodies)


def used_outputs(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.use_count or node.is_pinned]


class RegionFinder:
    """Reads the top graph, whose calls are inlined, and edits nothing."""

    def __init__(self, chosen: Sequence[Endpoint], ctx: Context) -> None:
        self._ctx, endpoints = ctx, endpoints_of(ctx.model)
        self._v1, self._tracer = V1Regions(ctx.model.graph), Tracer(ctx.model)
        self._outputs = {value.node for e in endpoints for value in e.top.output_values}
        self._keys: dict[Node, list[str | None]] = {}  # Of the endpoints that need each node.
        for endpoint in endpoints:
            for node in needed_by(endpoint):
                self._keys.setdefault(node, []).append(endpoint.key)
        keys = {endpoint.key for endpoint in chosen}
        self._order = [n for n in ctx.model.graph.sorted() if keys & {*self._keys.get(n, ())}]
        self._fed = {
            value: _rows_of(value, completed(value.shape, t.shape) if t.is_dense else Shape())
            or Traced(Unproven(value.node))
            for endpoint in endpoints
            for t in endpoint.top.inputs.values()
            for value in t.values
        }
        self._causes: dict[Node, Unproven] = {}
        self._unproven: set[Value] = set()
        self.traced = dict(self._fed)
        self._trace()
        self._barriers = set(filter(self._is_barrier, self._order))
        self.products = {node: None for node in self._order if self._is_product(node)}

    def mixing(self, outputs: Iterable[Value]) -> Unproven | None:
        """A node that makes some output depend on several rows of the inputs."""
        traced = self._tracer.trace(self._order, self._fed)
        roles = (traced[value].role for value in outputs if value in traced)
        return next((role for role in roles if isinstance(role, Unproven) and role.mixes), None)

    def cause(self, node: Node) -> Unproven:
        """What keeps a node out of every region: the nearest barrier before it, or else after."""
        nearby = (*ancestors([node]), *ancestors([node], lambda each: each.users))
        causes = (self._causes[n] for n in nearby if n in self._causes and n in self._barriers)
        return next(causes, Unproven(node))

    def regions(self) -> list[Region]:
        """A region lies among nodes that the same endpoints need, so all of them can feed it."""
        parts: dict[tuple[str | None, ...], list[Node]] = {}
        for node in self._order:
            if node not in self._barriers and not self._is_fixed(node):
                parts.setdefault(tuple(self._keys[node]), []).append(node)
        stages = self._stages()
        return [region for nodes in parts.values() for region in self._regions_in(nodes, stages)]

    def _trace(self) -> None:
        """Behind what is not understood, such as parsing, any free first axis serves as a batch."""
        batches = {value: frozenset([value]) for value in self._fed}  # Those that each comes from.
        for node in self._order:
            given = {v: self.traced[v] for v in (*node.inputs, *node.outputs) if v in self.traced}
            sources = [batches.get(value, frozenset()) for value in node.inputs]
            is_shaped = node.op in ("Reshape", "Slice") and sources[0] and sources[-1]
            if is_shaped and sources[0].isdisjoint(sources[-1]):  # Their rows may differ in number.
                given[node.inputs[-1]] = Traced(Unproven(node))
            found, behind = self._tracer.trace([node], given), frozenset().union(*sources)
            for value in (value for value in node.outputs if value not in self._fed):
                self.traced[value], batches[value] = found[value], behind
                if isinstance(role := found[value].role, Unproven):
                    self._causes.setdefault(node, role)
                    self._unproven.add(value)
                    self.traced[value] = self._restarted(value) or found[value]
                    batches[value] = frozenset([value])

    def _restarted(self, value: Value) -> Traced | None:
        if self._v1.is_conditional(value) or self._v1.loop_around(value):
            return None
        return _rows_of(value, self._ctx.shape(value, trust_batch_size=True))

    def _is_barrier(self, node: Node) -> bool:
        if self._v1.encloses(node) or self._fed.keys() & node.outputs:
            return True
        if not node.outputs:
            return node.op != "NoOp"
        inputs = (self.traced.get(value) for value in node.inputs)
        if any(each is None or isinstance(each.role, Unproven) for each in inputs):
            return True
        # A batch norm or a loop also returns what only its gradient needs.
        return not self._unproven.isdisjoint(used_outputs(node) or node.outputs)

    def _is_fixed(self, node: Node) -> bool:
        return all(self.traced[value].role is Shared.FIXED for value in node.outputs)

    def _is_product(self, node: Node) -> bool:
        return any(n.op in _PRODUCTS for n in with_callees([node])) and not self._is_fixed(node)

    def _stages(self) -> dict[Node, int]:
        """The most barriers on a path to each node."""
        stages: dict[Node, int] = {}
        for node in self._order:
            before = (stages.get(each, 0) + (each in self._barriers) for each in producers(node))
            stages[node] = max(before, default=0)
        return stages

    def _regions_in(self, nodes: list[Node], stages: Mapping[Node, int]) -> Iterator[Region]:
        """Each batch makes a request wait, so only the stage with the most products is taken."""
        products = [node for node in nodes if node in self.products or not self.products]
        if not products:
            return
        ((stage, _),) = Counter(stages[node] for node in products).most_common(1)
        early = ancestors(node for node in products if stages[node] == stage)
        front = ancestors(self._barriers & early)
        back = ancestors(self._barriers.difference(early), lambda node: node.users)
        core = {node: None for node in nodes if node in early and node not in front}
        tail = [node for node in nodes if node not in early and node not in back]
        for members in self._components(core):
            if self.products and members.keys().isdisjoint(self.products):
                continue
            inputs = self._inputs(members, members)
            for node in tail:  # Another input might have another number of rows.
                reads = [v for v in node.inputs if self.traced[v].role is not Shared.FIXED]
                if all(value.node in members or value in inputs for value in reads):
                    members[node] = None
            if (region := self._region(members, inputs)).results:
                yield region

    def _inputs(self, nodes: Iterable[Node], members: Mapping[Node, None]) -> list[Value]:
        """The batches that some members read. What is no batch is computed again from one."""
        found: dict[Value, None] = {}

        def inner(node: Node) -> Iterator[Node]:
            for value in node.inputs:
                traced = self.traced[value]
                if value.node not in members and traced.role is not Shared.FIXED:
                    self._ctx.require(not isinstance(traced.role, Unproven), str(traced.role))
                    if traced.is_batch_major:
                        found[value] = None
                    else:
                        yield value.node

        ancestors(nodes, inner)
        return list(found)

    def _components(self, core: Mapping[Node, None]) -> Iterator[dict[Node, None]]:
        """Parts that share no tensor may be fed different numbers of rows."""
        links: dict[Node, list[Node]] = {node: [] for node in core}
        readers: dict[Value, Node] = {}
        for node in core:
            sharing = [readers.setdefault(value, node) for value in self._inputs([node], core)]
            for other in (*sharing, *(value.node for value in node.inputs if value.node in core)):
                links[node].append(other)
                links[other].append(node)
        seen: set[Node] = set()
        for node in core:
            if node not in seen:
                seen.update(component := ancestors([node], links.__getitem__))
                yield dict.fromkeys(component)

    def _region(self, members: dict[Node, None], inputs: list[Value]) -> Region:
        def can_split(node: Node) -> bool:
            return all(self.traced[value].is_batch_major for value in used_outputs(node))

        def is_read_outside(node: Node) -> bool:
            readers = (each for each in node.consumers if each in self._keys)
            return node in self._outputs or any(each not in members for each in readers)

        def recomputed_from(node: Node) -> list[Node]:
            return [] if can_split(node) else [v.node for v in node.inputs if v.node in members]

        visible = ancestors(filter(is_read_outside, members), recomputed_from)
        staying = {node: None for node in visible if not can_split(node)}
        results = [node for node in visible if node not in staying]
        return Region(members.keys(), inputs, results, staying.keys())

    def awaited_by(self, region: Region) -> list[Node]:
        """The assertions and the like that run before a region."""
        before = (node for node in ancestors(region.nodes) if node in self._barriers)
        keys = {*self._keys[region.results[0]]}
        needed = (node for node in before if keys <= {*self._keys[node]})
        always = (node for node in needed if not self._v1.encloses(node) and not node.can_be_fed)
        return [node for node in always if node.control_consumers]


def _rows_of(value: Value, shape: Shape) -> Traced | None:
    """Requests can be joined only if they are sure to agree in all sizes but the first."""
    dims = shape.dims
    if not dims or dims[0] is not None or not all(dims[1:]):
        return None
    return None if value.dtype in (None, DType.RESOURCE, DType.VARIANT) else batch_of(dims)
