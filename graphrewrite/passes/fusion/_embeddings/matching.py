"""A view of values for `match` that hides how lookups are spelled."""

from __future__ import annotations

from collections.abc import Iterable

from graphrewrite import Context, Node, Value

_SYNONYMS = {"Add": "AddV2", "Div": "RealDiv", "SelectV2": "Select"}
_MAX_OPERANDS = 8  # A parser may have thousands, and no pattern looks at them.


def view(value: Value) -> tuple[str, list[Value]]:
    """The op that computes a value, and the sources of its operands.

    An output after the first is spelled as in `Unique:1`. Synonyms get one name, and `Gather`
    stands for any gather of whole rows. The op is empty where the value can be fed.
    """
    value = value.source
    node = value.node
    if node.can_be_fed:
        return "", []
    op, inputs = _SYNONYMS.get(node.op, node.op), node.inputs
    if op == "GatherV2" and inputs[2].literal == 0 and not node.attrs["batch_dims"]:
        op, inputs = "Gather", inputs[:2]
    inputs = inputs if len(inputs) <= _MAX_OPERANDS else ()
    # A variable may have changed since an Identity read it.
    operands = [x if x.source.is_ref else x.source for x in inputs]
    return f"{op}:{value.index}" if value.index else op, operands


def readers(value: Value) -> list[Node]:
    """The nodes that read a value, directly or through Identity nodes that nothing names."""
    found, pending = [], [value]
    while pending:
        for node in pending.pop().consumers:
            if node.op == "Identity" and not node.named_by and node.consumers:
                pending += node.outputs
            else:
                found.append(node)
    return found


def require_local(nodes: Iterable[Node], ctx: Context) -> None:
    ctx.require(all(map(ctx.is_local, nodes)), "it is placed on an accelerator or on another task")
