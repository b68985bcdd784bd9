"""The names that a GraphDef cannot hold, and that whoever runs or converts it needs."""

from __future__ import annotations

from typing import Any

from graphrewrite.ir.model import Model
from graphrewrite.views.summary import entries_of, entries_to_dicts


def tensor_names(model: Model) -> dict[str, Any]:
    """The inputs and outputs of each signature, or else of the graph, and what to run first."""
    working = (node for node in model.initializers if node.op != "NoOp" or node.control_inputs)
    return {
        "entries": entries_to_dicts(entries_of(model)),
        "initializers": [node.name for node in working],
    }


def format_tensor_names(names: dict[str, Any]) -> str:
    """With commas alone between names, as `--inputs` and `--outputs` take them."""
    lines = []
    for entry in names["entries"]:
        of = f" of {entry['signature']}" if entry["signature"] else ""
        for side in ("inputs", "outputs"):
            ports = entry[side]
            tensors = ",".join(dict.fromkeys(name for port in ports for name in port["tensors"]))
            lines.append(f"{side.title()}{of}: {tensors}")
            if of and len(ports) > 1:  # Names like `StatefulPartitionedCall:1` do not tell.
                lines += [f"  {port['key']} is {','.join(port['tensors'])}" for port in ports]
    if names["initializers"]:
        lines.append(f"Run once after importing: {','.join(names['initializers'])}")
    return "\n".join(lines)
