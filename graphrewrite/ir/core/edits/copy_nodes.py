"""Copies nodes within a graph or between two."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.attr_names import COLOCATION
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.names import legal_name
from graphrewrite.ops import MISSING

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph


def copy_nodes(
    target: Graph,
    nodes: list[Node],
    rename: Callable[[str], str] | None,
    values: Mapping[Value, Value],
    controls: Mapping[Node, Sequence[Node]],
) -> dict[Node, Node]:
    if not nodes:
        return {}
    source = nodes[0]._graph
    originals = dict.fromkeys(nodes)
    _check(source, target, originals, values, controls)

    copies = {}
    for node in originals:
        name = legal_name(rename(node._name) if rename else node._name)
        copy = copies[node] = target._create(node._proto, name)
        target._origins[copy] = source._origin(node)
        if node in source._lazy_values:
            target._lazy_values[copy] = source._lazy_values[node]

    def counterpart(value: Value) -> Value:
        copy = copies.get(value._node)
        if copy is None or value in values:
            return values.get(value, value)
        if value._port is None:
            return copy._output(value._index)
        return copy._outputs.setdefault(value._port, Value(copy, value._index, value._port))

    stand_ins = {old._node: new._node for old, new in values.items()} | copies if values else copies
    for node, copy in copies.items():
        if node._inputs:
            copy._connect([counterpart(value) for value in node._inputs])
        for control in node._control_inputs:
            is_copied = control in copies
            copy.add_control_inputs(
                [copies[control]] if is_copied else controls.get(control, [control])
            )
        if COLOCATION in node._proto.attr:
            anchors = [stand_ins.get(anchor, anchor) for anchor in node.colocated_with]
            target._colocation.set(copy, [anchor for anchor in anchors if anchor._graph is target])
            target._colocation.write(copy)
        if source is target:
            if not values and node not in source._unchecked:
                del target._unchecked[copy]  # It is as valid as the original.
            if node in source._references:
                target._model._names.join_contexts(copy, like=node)
    if target._has_v1_loops():
        _separate_frames(source, target, copies)
    return copies


def _check(
    source: Graph,
    target: Graph,
    nodes: Mapping[Node, None],
    values: Mapping[Value, Value],
    controls: Mapping[Node, Sequence[Node]],
) -> None:
    source._check_members(*nodes)
    changes_spelling = (source is source._model._graph) != (target is target._model._graph)
    for node in nodes:
        if node._is_boundary:
            raise EditError(f"'{node._name}' belongs to the function's signature")
        for value in node._inputs:
            if value._node._op == MISSING:
                raise EditError(f"'{node._name}' reads '{value._node._name}', which does not exist")
            if value._node not in nodes:
                target._check_members(values.get(value, value)._node)
                values.get(value, value)._check_stands_for(value)
        for control in node._control_inputs:
            if control not in nodes:
                target._check_members(*controls.get(control, [control]))
        # Only a definition can turn one spelling of an output into the other.
        if changes_spelling and node._outputs and node._output_slots() is None:
            raise EditError(f"the outputs of the op '{node._op}' are not known")


def _separate_frames(source: Graph, target: Graph, copies: Mapping[Node, Node]) -> None:
    """Gives each loop that was copied whole a frame of its own."""
    copied = [node for node in copies if node._op in ops.ENTERS]
    if not copied:
        return
    new = {copies[node] for node in copied}
    taken = {_frame(node) for node in target.find(*ops.ENTERS) if node not in new}
    partial = {_frame(n) for n in source.find(*ops.ENTERS) if n not in copies and n not in new}
    frames: dict[str, str] = {}
    for node in copied:
        frame = _frame(node)
        if frame not in partial:
            if frame not in frames:
                name = f"{copies[node]._name}/frame"
                while name in taken:
                    name += "_"
                frames[frame] = name
            copies[node]._store_attr("frame_name", encode("frame_name", frames[frame]))


def _frame(enter: Node) -> str:
    return enter._text_attr("frame_name")
