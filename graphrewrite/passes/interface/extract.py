from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    Guarantee,
    Model,
    ModelPass,
    Node,
    UsageError,
    Value,
    ancestors,
    ops,
)
from graphrewrite.analysis.addresses import Address, Addresses
from graphrewrite.analysis.effects import Effects
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.ir.core.edits.change_op import cut_to_placeholder
from graphrewrite.ir.core.value import top_spelling
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.saved_model.endpoint_io import (
    EndpointIO,
    IOTensor,
    check_input_keys,
    parameter_name,
)
from graphrewrite.ir.saved_model.endpoints import (
    Endpoint,
    endpoints_of,
    rekey_signatures,
    set_interface,
)
from graphrewrite.ir.saved_model.savers import saver_of
from graphrewrite.ir.saved_model.training_state import drop_bookkeeping, init_entries
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.passes.interface._find_tensor import ShapeFinder, check_usable
from graphrewrite.passes.interface._inline_to_top import hoist
from graphrewrite.passes.interface._shared import nodes_run_by, unfed_placeholders
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.input_shapes.change_shapes import derive_shapes_again, may_set_sizes
from graphrewrite.transforms.warmup.retry import retries_warmup

_ONLY_READ = ops.PLACEHOLDERS | {"ReadVariableOp", "ResourceGather", "VarHandleOp"}


@dataclass(frozen=True, kw_only=True)
class Extract(ModelPass):
    """Cuts out the part of a model between some tensors.

    A tensor is named as for `expose`, or by its key in a signature. The default signature is
    searched first. Each new input is a placeholder with the dtype and shape of the tensor that it
    replaces. It has that node's name, or `<node>/<index>` for one output of several. The calls
    around the tensors are inlined.

    A model with signatures is left with one, `serving_default`. Its keys are the names as given,
    with underscores for what cannot be in a Python name. Keras's endpoint follows it, and the
    loaded object loses its other methods. The checkpoint stays whole; `serve` sheds the weights
    that are no longer needed.

    Options:
        outputs: The tensors that the part computes.
        inputs: All the tensors that it is fed. By default, the old inputs that it needs.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    outputs: Sequence[str]
    inputs: Sequence[str] = ()

    @retries_warmup
    def run(self, model: Model, ctx: Context) -> None:
        if not self.outputs:
            raise UsageError("Name at least one output.")
        old, inputs, outputs = self._locate(model)
        has_signature = old.key is not None or model.kind == "saved_model"
        _check_cuts(model, inputs.values())
        if has_signature:
            check_input_keys(inputs, set(inputs) - set(old.top.inputs))
        finder = ShapeFinder(model)
        addresses = [a for a in (*inputs.values(), *outputs.values()) if isinstance(a, Address)]
        shapes = {address: finder.of(address.value) for address in addresses}

        if idle := [key for key, signature in model.signatures.items() if not signature.outputs]:
            rekey_signatures(model, dict.fromkeys(idle))
        if warning := drop_object_graph(model):
            ctx.warn(f"{warning} Its methods belong to the whole model.")
        drop_bookkeeping(model, keeping=set(init_entries(model)))
        values = hoist(list(shapes), ctx, fed=[a for a in addresses if a in inputs.values()])
        ends = EndpointIO(model.graph)
        for side, found in ((ends.inputs, inputs), (ends.outputs, outputs)):
            for key, at in found.items():
                side[key] = IOTensor.of(values[at], shapes[at]) if isinstance(at, Address) else at
        if not self.inputs:
            run = nodes_run_by(EndpointIO(model.graph, old.top.inputs, ends.outputs))
            ends.inputs = {k: t for k, t in old.top.inputs.items() if _is_among(t, run)}
        sizes = [t for t in ends.inputs.values() if may_set_sizes(t.values[0], t.shape)]
        _cut_at_inputs(ends)
        _stop_waiting_for_the_rest(ends, ctx)
        _check_complete(ends, old, ctx)
        set_interface(model, ends, signature=DEFAULT_SIGNATURE if has_signature else None)
        remove_dead_code(model)
        derive_shapes_again((tensor.values[0] for tensor in sizes), ctx, only_pins=False)

    def _locate(self, model: Model) -> tuple[Endpoint, _Located, _Located]:
        """The first endpoint that has all the tensors, or else the first of all, and those."""
        endpoints = sorted(endpoints_of(model), key=lambda e: e.key != DEFAULT_SIGNATURE)
        addresses = Addresses(model)
        sides = {"input": self.inputs, "output": self.outputs}
        for endpoint in endpoints:
            run = nodes_run_by(endpoint.top)
            if all(
                _keyed_tensor(endpoint, role, name) or addresses.find(name, run)
                for role, names in sides.items()
                for name in names
            ):
                break
        else:
            endpoint = endpoints[0]
            run = nodes_run_by(endpoint.top)

        located: dict[str, _Located] = {role: {} for role in sides}
        for role, names in sides.items():
            for name in names:
                found: IOTensor | Address | None = _keyed_tensor(endpoint, role, name)
                key = endpoint.key_for(name)
                if found is None:
                    found = addresses.find(name, run) or addresses.resolve(name)
                    check_usable(found, role)
                    key = parameter_name(name.removesuffix(":0")) if endpoint.key else found.name
                if located[role].setdefault(key, found) is not found:
                    raise UsageError(f"Two {role}s would be named '{key}'.")
        return endpoint, located["input"], located["output"]


_Located = dict[str, IOTensor | Address]
"""By key: an old input or output, or a new one."""


def _keyed_tensor(endpoint: Endpoint, role: str, name: str) -> IOTensor | None:
    tensors = endpoint.top.inputs if role == "input" else endpoint.top.outputs
    return tensors.get(endpoint.key_for(name))


def _is_among(tensor: IOTensor, nodes: Set[Node]) -> bool:
    return any(value.node in nodes for value in tensor.values)


def _check_cuts(model: Model, inputs: Iterable[IOTensor | Address]) -> None:
    saver = saver_of(model)
    loading = ancestors([*model.initializers, *([saver.restore] if saver else [])])
    seen = set()
    for address in (found for found in inputs if isinstance(found, Address)):
        if address.value.is_ref:
            raise UsageError(f"{address} is a variable itself. Cut at a node that reads it.")
        if address.top_node in loading:
            raise UsageError(f"{address} cannot be an input: loading the model needs it.")
        if address in seen:
            raise UsageError(f"{address} is given twice as an input.")
        seen.add(address)


def _cut_at_inputs(ends: EndpointIO) -> None:
    for tensor in ends.inputs.values():
        value = tensor.values[0]
        if tensor.is_dense and value.node.op not in ops.PLACEHOLDERS:
            ends.follow(value, cut_to_placeholder(value, tensor.shape))


def _stop_waiting_for_the_rest(ends: EndpointIO, ctx: Context) -> None:
    """Drops the control edges from what can no longer run, unless they decide a TF1 branch."""
    fed = {value.node for value in ends.input_values}
    unfed = ancestors(
        unfed_placeholders(ends), lambda node: (n for n in node.consumers if n not in fed)
    )
    regions, before = V1Regions(ends.graph), nodes_run_by(ends)
    for node in before:
        lost = [c for c in node.control_inputs if c in unfed and not regions.encloses(c)]
        node.remove_control_inputs(lost if node not in unfed else ())
    after, effects = nodes_run_by(ends), Effects(ends.graph.model)
    for node in before:
        if node not in after and node.op not in _ONLY_READ and not effects.is_free_of_effects(node):
            ctx.skip(node, "it is outside the part, which no longer waits for its effects")


def _check_complete(ends: EndpointIO, old: Endpoint, ctx: Context) -> None:
    run = nodes_run_by(ends)
    keys: dict[Value, str] = {v: key for key, t in old.top.inputs.items() for v in t.values}
    missing = [node.outputs[0] for node in unfed_placeholders(ends) if node in run]
    if names := dict.fromkeys(keys.get(value) or top_spelling(value) for value in missing):
        raise UsageError(
            f"The outputs also depend on {', '.join(map(repr, names))}. Add that to the inputs, or "
            "a tensor on every way from it to the outputs."
        )
    for key, tensor in ends.inputs.items():
        if not _is_among(tensor, run):
            ctx.warn(f"No output depends on the input '{key}'.")
