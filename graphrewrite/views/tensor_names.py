"""The names that a GraphDef cannot hold, and that whoever runs or converts it needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphrewrite.ir.model import Model
from graphrewrite.ir.value import Value


def tensor_names(model: Model) -> dict[str, Any]:
    """The inputs and outputs of each signature, or else of the graph, and what to run first."""
    entries = [
        {
            "signature": key,
            "inputs": _names(v for t in signature.inputs.values() for v in t.values),
            "outputs": _names(v for t in signature.outputs.values() for v in t.values),
        }
        for key, signature in model.signatures.items()
    ]
    if model.outputs:
        entries.append(
            {"signature": "", "inputs": _names(model.inputs), "outputs": _names(model.outputs)}
        )
    working = (node for node in model.initializers if node.op != "NoOp" or node.control_inputs)
    return {"entries": entries, "initializers": [node.name for node in working]}


def format_tensor_names(names: dict[str, Any]) -> str:
    """With commas alone between names, as `--inputs` and `--outputs` take them."""
    lines = []
    for entry in names["entries"]:
        of = f" of {entry['signature']}" if entry["signature"] else ""
        lines += [f"{side.title()}{of}: {','.join(entry[side])}" for side in ("inputs", "outputs")]
    if names["initializers"]:
        lines.append(f"Run once after importing: {','.join(names['initializers'])}")
    return "\n".join(lines)


def _names(values: Iterable[Value]) -> list[str]:
    return list(dict.fromkeys(value.name for value in values))
