from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Shape,
    UsageError,
    Value,
    ancestors,
)
from graphrewrite.analysis.addresses import Address, Addresses
from graphrewrite.ir.core.value import top_spelling
from graphrewrite.ir.interprocedural.expose_values import ValueExposer
from graphrewrite.ir.interprocedural.specialize_calls import loses_gradient
from graphrewrite.ir.saved_model.endpoint_io import EndpointIO, IOTensor
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of, write_endpoints
from graphrewrite.ir.saved_model.serving_apis import EXAMPLE_APIS
from graphrewrite.ir.types.names import NODE_NAME, legal_name
from graphrewrite.passes.interface._find_tensor import ShapeFinder, check_usable, route_to
from graphrewrite.passes.interface._shared import nodes_run_by, unfed_placeholders
from graphrewrite.transforms.warmup.retry import retries_warmup


@dataclass(frozen=True, kw_only=True)
class Expose(ModelPass):
    """Adds inner tensors as outputs.

    A tensor inside calls has the name that inlining gives it, `<call>/<node>`, which
    `inspect --find` shows. An ending of that name will do, if it fits only one tensor of a
    signature. A tensor inside a branch or a loop cannot be an output.

    The output is added to each signature that computes the tensor, or else to each that has the
    inputs for it; to Classify and Regress signatures only if there is no other. In a bare graph it
    is an Identity named by the key. Old outputs keep their tensor names.

    Options:
        outputs: The tensor for each new key, as in `{'features': 'avg_pool/Mean'}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    outputs: Mapping[str, str]

    @retries_warmup
    def run(self, model: Model, ctx: Context) -> None:
        plan = self._plan(model)
        finder = ShapeFinder(model)
        shapes = {a: finder.of(a.value) for found in plan.values() for a in found.values()}
        for address in shapes:
            if any(loses_gradient(hop.function) for hop in address.path):
                ctx.warn(f"A call around {address} loses its custom gradient in the signature.")

        exposer = ValueExposer()
        # All at once, because signatures of the top graph may share a call.
        on_top = dict(
            zip(shapes, exposer.expose(model.graph, [*map(route_to, shapes)]), strict=True)
        )
        for endpoint, found in plan.items():
            _add_outputs(endpoint.top, {key: (on_top[a], shapes[a]) for key, a in found.items()})
        write_endpoints(model, plan)

    def _plan(self, model: Model) -> dict[Endpoint, dict[str, Address]]:
        endpoints, addresses = endpoints_of(model), Addresses(model)
        scopes = [{e: find(e.top) for e in endpoints} for find in (nodes_run_by, _computable)]
        plan: dict[Endpoint, dict[str, Address]] = {endpoint: {} for endpoint in endpoints}
        for key, name in self.outputs.items():
            for endpoint, address in _endpoints_computing(name, addresses, scopes).items():
                check_usable(address, "output")
                _check_key(key, endpoint, address)
                plan[endpoint][key] = address
        return {endpoint: found for endpoint, found in plan.items() if found}


def _computable(ends: EndpointIO) -> set[Node]:
    """The nodes that need no placeholder besides the inputs."""
    fed = {value.node for value in ends.input_values}
    unfed = ancestors(unfed_placeholders(ends), lambda n: (u for u in n.users if u not in fed))
    return set(ends.graph.nodes).difference(unfed)


def _endpoints_computing(
    name: str, addresses: Addresses, scopes: Sequence[Mapping[Endpoint, Container[Node]]]
) -> dict[Endpoint, Address]:
    for scope in scopes:
        found = {
            e: address for e, nodes in scope.items() if (address := addresses.find(name, nodes))
        }
        if found:
            return {
                e: address for e, address in found.items() if e.method_name not in EXAMPLE_APIS
            } or found
    address = addresses.resolve(name)
    raise UsageError(f"{address} cannot be computed from the inputs of any one signature or graph.")


def _check_key(key: str, endpoint: Endpoint, address: Address) -> None:
    if not key:
        raise UsageError(f"The key for {address} is empty.")
    if key in endpoint.top.outputs:
        raise UsageError(f"There is already an output '{key}' in {endpoint}.")
    if endpoint.key is None and not _is_named(address.value, key, endpoint.top):
        if not NODE_NAME.fullmatch(key):
            raise UsageError(f"'{key}' is not a legal name for a node.")
        if key in endpoint.top.graph:
            raise UsageError(f"The graph already has a node named '{key}'.")


def _is_named(value: Value, key: str, ends: EndpointIO) -> bool:
    return value.node.graph is ends.graph and top_spelling(value) == key


def _add_outputs(ends: EndpointIO, outputs: Mapping[str, tuple[Value, Shape]]) -> None:
    for key, (value, shape) in outputs.items():
        if not _is_named(value, key, ends):
            value = ends.graph.add("Identity", [value], name=legal_name(key)).outputs[0]
        ends.outputs[key] = IOTensor.of(value, shape)
