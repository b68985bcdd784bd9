"""Recomputes from the new sizes the constants that came from the old ones, or refuses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from graphrewrite.errors import UsageError
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.interprocedural.recorded_shapes import Downstream
from graphrewrite.pipeline.context import Context
from graphrewrite.transforms.input_shapes.changed_axes import (
    BakedInSize,
    ChangedAxes,
    Changes,
    nodes_run,
)
from graphrewrite.transforms.input_shapes.in_arithmetic import sizes_in_arithmetic
from graphrewrite.transforms.input_shapes.in_loops import sizes_in_loops
from graphrewrite.transforms.input_shapes.in_operands import sizes_in_operands

Meaning: TypeAlias = Literal["follow", "keep"]
Meanings: TypeAlias = Meaning | Mapping[str, Meaning] | None
"""What the user says of the constants in all nodes, or in each by its name."""

_NODES_NAMED = 5


def update_baked_in_sizes(
    changes: Changes, downstream: Downstream, meanings: Meanings, ctx: Context
) -> bool:
    """Returns whether it edited anything."""
    model, has_edited = ctx.model, False
    changed = ChangedAxes(model, changes)
    for node in downstream.unentered:
        if any(map(changed.of, node.inputs)):
            raise UsageError(
                f"The function of the {node.op} '{node.name}' was traced for the old shapes, and "
                "cannot be given new ones."
            )
    unaffected = {f for f in model.functions.values() if f not in downstream.regions}
    # A constant hides the change from all that comes after it, until it is made to follow.
    while True:
        graphs = (model.graph, *model.functions.reachable([model.graph]))
        run = nodes_run(model)
        nodes = [node for g in graphs if g not in unaffected for node in g if node in run]
        found = list(_find(nodes, changed))
        edits = [
            (s.node, s.follow) for s in found if s.follow and _meaning(s, meanings) == "follow"
        ]
        if not edits:
            break
        for node, follow in edits:
            sources = [value.node for value in node.inputs]
            follow(Builder(node))
            node.graph.remove_unused(sources)
        ctx.count("sizes rewritten", len(edits))
        changed.update()
        has_edited = True
    if unsettled := [size for size in found if _meaning(size, meanings) != "keep"]:
        raise UsageError(_refusal(unsettled))
    return has_edited


def _find(nodes: Sequence[Node], changed: ChangedAxes) -> Iterator[BakedInSize]:
    yield from sizes_in_arithmetic(nodes, changed)
    for node in nodes:
        yield from sizes_in_operands(node, changed)
    # Last, since a loop that follows may get copies of its functions, edits included.
    for node in reversed(nodes):
        yield from sizes_in_loops(node, changed)


def _meaning(size: BakedInSize, meanings: Meanings) -> Meaning | None:
    by_default: Meaning | None = "follow" if size.is_certain else None
    if isinstance(meanings, Mapping):
        return meanings.get(size.node.name, by_default)
    return by_default or meanings


def _refusal(sizes: Sequence[BakedInSize]) -> str:
    by_name = {size.node.name: size for size in reversed(sizes)}
    lines = [
        f"  {size.number:g} in the {size.node.op} '{name}', where an axis had the size "
        f"{size.axis.old_size}{'' if size.follow else '; it cannot be made to follow'}"
        for name, size in reversed(by_name.items())
    ]
    if len(lines) > _NODES_NAMED:
        lines[_NODES_NAMED:] = [f"  and {len(lines) - _NODES_NAMED} more"]
    example = {sizes[0].node.name: "follow" if sizes[0].follow else "keep"}
    advice = (
        "Say with `constants` whether each is to 'follow' the new size or to 'keep' its value, as "
        f"in constants={example}, or give one of those words for all."
    )
    if not all(size.follow for size in sizes):
        advice += " If it is the batch size that changes, use free_batch."
    return "\n".join(["These constants may have been computed from an old size:", *lines, advice])
