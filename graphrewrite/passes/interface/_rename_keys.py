"""Renames the keys on one side of every endpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeVar

from graphrewrite import Context, DType, Model, UsageError
from graphrewrite.ir.object_graph.carry_over import call_signatures_without_outputs
from graphrewrite.ir.object_graph.objects import object_graph_of
from graphrewrite.ir.saved_model.endpoint_io import check_input_keys
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of, write_endpoints
from graphrewrite.passes.interface._shared import no_such

T = TypeVar("T")


def renamed(items: Mapping[str, T], mapping: Mapping[str, str], what: str) -> dict[str, T]:
    """`items` under their new keys. Refuses a key that is empty or taken."""
    result: dict[str, T] = {}
    for old, item in items.items():
        new = mapping.get(old, old)
        if old in mapping and not new:
            raise UsageError(f"The new name of '{old}' is empty.")
        if new in result:
            raise UsageError(f"Two {what} would be named '{new}'.")
        result[new] = item
    return result


def rename_keys(
    model: Model, side: Literal["inputs", "outputs"], mapping: Mapping[str, str], ctx: Context
) -> None:
    endpoints = endpoints_of(model)
    for name in mapping:
        if not any(e.key_for(name) in getattr(e.top, side) for e in endpoints):
            known = (key for endpoint in endpoints for key in getattr(endpoint.top, side))
            raise no_such(side.removesuffix("s"), name, known)
    changes: dict[Endpoint, dict[str, str]] = {}
    for endpoint in endpoints:
        tensors = getattr(endpoint.top, side)
        pairs = ((endpoint.key_for(old), endpoint.key_for(new)) for old, new in mapping.items())
        if own := {old: new for old, new in pairs if old in tensors and old != new}:
            changes[endpoint] = own
            keys = renamed(tensors, own, f"{side} of {endpoint}")
            if side == "inputs" and endpoint.key is not None:
                check_input_keys(keys, own.values())
            elif endpoint.key is not None:
                _mention_base64(endpoint, own, ctx)

    if object_graph_of(model) and any(not endpoint.top.outputs for endpoint in changes):
        call_signatures_without_outputs(model)  # Their keys still tell which input is which.

    # Nodes first: only their new names can still be refused, and then nothing has changed yet.
    for group in ([e for e in changes if e.key is None], [e for e in changes if e.key is not None]):
        for endpoint in group:
            setattr(
                endpoint.top, side, renamed(getattr(endpoint.top, side), changes[endpoint], side)
            )
        write_endpoints(model, group)


def _mention_base64(endpoint: Endpoint, outputs: Mapping[str, str], ctx: Context) -> None:
    """For an input the ending does not matter: a request marks each value that is in base64."""
    for old, new in outputs.items():
        is_text = endpoint.top.outputs[old].values[0].dtype is DType.STRING
        if is_text and old.endswith("_bytes") != new.endswith("_bytes"):
            form = '{"b64": ...}' if new.endswith("_bytes") else "plain text, unfit for binary data"
            ctx.warn(
                "TensorFlow Serving's REST API writes an output in base64 only if its key ends in "
                f"'_bytes'. As '{new}', '{old}' now comes as {form}."
            )
