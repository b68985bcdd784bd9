"""The record of what edits did, so that no pass has to say."""

from __future__ import annotations

from typing import Generic, TypeVar

NodeT = TypeVar("NodeT")


class Changes(Generic[NodeT]):
    """The net effect of some edits. Dicts stand in for sets, to keep an order."""

    def __init__(self) -> None:
        self.added: dict[NodeT, None] = {}
        self.changed: dict[NodeT, None] = {}
        self.changed_unindexed = 0  # In graphs that have no `Node`s yet.
        self.removed = 0
        self.released: dict[NodeT, None] = {}  # Nodes that lost a consumer.
        self.functions_added: dict[str, None] = {}
        self.functions_removed = 0
        self.other = 0  # Edits to function attributes, signatures, collections or weights.

    def __bool__(self) -> bool:
        nodes = self.added or self.changed or self.changed_unindexed or self.removed
        return bool(nodes or self.functions_added or self.functions_removed or self.other)


class Journal(Generic[NodeT]):
    """Passes each edit on to every open record. The first one lasts as long as the model."""

    def __init__(self) -> None:
        self.total: Changes[NodeT] = Changes()
        self.records = [self.total]

    def node_added(self, node: NodeT) -> None:
        for record in self.records:
            record.added[node] = None

    def node_changed(self, node: NodeT) -> None:
        for record in self.records:
            if node not in record.added:
                record.changed[node] = None

    def unindexed_nodes_changed(self, count: int) -> None:
        for record in self.records:
            record.changed_unindexed += count

    def node_released(self, node: NodeT) -> None:
        if self.records[-1] is not self.total:
            self.records[-1].released[node] = None

    def node_removed(self, node: NodeT) -> None:
        for record in self.records:
            record.changed.pop(node, None)
            record.released.pop(node, None)
            if node in record.added:
                del record.added[node]
            else:
                record.removed += 1

    def function_added(self, name: str) -> None:
        for record in self.records:
            record.functions_added[name] = None

    def function_removed(self, name: str) -> None:
        for record in self.records:
            if name in record.functions_added:
                del record.functions_added[name]
            else:
                record.functions_removed += 1

    def other_changed(self) -> None:
        for record in self.records:
            record.other += 1
