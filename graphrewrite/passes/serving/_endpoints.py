"""Finds and changes inputs and outputs, alike in signatures and in a bare graph."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Literal

from graphrewrite import Model, Node, UsageError, Value
from graphrewrite.errors import suggestion
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import (
    DeclaredEndpoint,
    Endpoint,
    endpoints_of,
    write_endpoints,
)
from graphrewrite.ir.saved_model.resources import nodes_needed


def find_key(
    model: Model, side: Literal["inputs", "outputs"], name: str
) -> dict[Endpoint, IOTensor]:
    """The dense tensor under a key, in each endpoint that has the key."""
    sides: dict[Endpoint, dict[str, IOTensor]] = {
        endpoint: getattr(endpoint.top, side) for endpoint in endpoints_of(model)
    }
    found = {e: tensors[key] for e, tensors in sides.items() if (key := e.key_for(name)) in tensors}
    what = side.removesuffix("s")
    if not found:
        known = sorted({key for tensors in sides.values() for key in tensors})
        hint = suggestion(name, known) or f" The model has {', '.join(known[:10]) or 'none'}."
        raise UsageError(f"There is no {what} '{name}'.{hint}")
    for endpoint, tensor in found.items():
        if not tensor.is_dense:
            raise UsageError(f"The {what} '{name}' of {endpoint} is not a dense tensor.")
    return found


def nodes_run_by(endpoint: Endpoint) -> Set[Node]:
    """The nodes of the top graph that a call runs, when all its inputs are fed."""
    top = endpoint.top
    return nodes_needed(top.output_values, endpoint.targets, fed=set(top.input_values))


def update_endpoint(
    model: Model,
    signature: str | None,
    *,
    inputs: Mapping[str, Value | None] | None = None,
    outputs: Mapping[str, Value] | None = None,
) -> None:
    """Sets some keys of a signature, or else of the bare graph. An input of None is removed."""
    inputs, outputs = inputs or {}, outputs or {}
    if signature is not None:
        old = model.signatures[signature]
        model.set_signature(
            signature,
            inputs={key: new for key, new in {**old.inputs, **inputs}.items() if new},
            outputs={**old.outputs, **outputs},
        )
        return
    endpoint = DeclaredEndpoint(model)
    for side, given in ((endpoint.top.inputs, inputs), (endpoint.top.outputs, outputs)):
        for key, value in given.items():
            if value is None:
                del side[key]
            else:
                side[key] = IOTensor.of(value)
    write_endpoints(model, [endpoint])
