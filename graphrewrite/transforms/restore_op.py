"""What a model's restore op does, and edits that make it restore less or more."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from graphrewrite import ops
from graphrewrite.analysis.effects import Effects, may_write
from graphrewrite.analysis.state import makes_handle
from graphrewrite.errors import EditError
from graphrewrite.ir.core.calls import plain_call
from graphrewrite.ir.core.module import checkpoint_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model import savers
from graphrewrite.ir.saved_model.restore_spec import RestoreSpec, add_reader, restore_specs
from graphrewrite.transforms.control_edges import move_waiters
from graphrewrite.transforms.inline_call import Inliner


class Restorer:
    """The restore op, opened up into a NoOp that waits for steps such as assignments.

    Making one gives the model a saver if it has none, and takes away the saver's means to save.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._graph = model, model.graph
        saver = savers.saver_of(model) or savers.new_saver(model)
        self._filename, self._root = saver.filename, saver.restore
        if self._root.op != "NoOp" or not savers.only_restores(model):
            self._root = self._graph.add("NoOp", name="saver/restore", control_inputs=[self._root])
        savers.set_saver(model, savers.Saver(self._filename, self._root))
        self._inline_calls()
        effects = Effects.of(model)
        self.nodes = ancestors([self._root])
        self._entries: dict[Value, RestoreSpec] = {}
        self._readers = {node: None for node in self.nodes if self._parse(node)}
        others = (node for node in self.nodes if node not in self._readers)
        self.steps = {
            node: None for node in others if may_write(node, effects) and not makes_handle(node)
        }

    def source_of(self, step: Node) -> tuple[Node, RestoreSpec] | None:
        """The variable and the entry, if `step` plainly assigns one to the other."""
        if step.op not in ops.ASSIGNMENTS or len(step.inputs) != 2:
            return None
        handle, value = (value.source for value in step.inputs)
        entry = self._entries.get(value)
        return (handle.node, entry) if entry and handle.node.op in ops.VARIABLES else None

    def drop(self, steps: Iterable[Node]) -> None:
        """Stops running some steps, which nothing may read. Pruning then removes the rest."""
        steps = list(steps)
        for step in steps:
            del self.steps[step]
            move_waiters(step, step.control_inputs)
        self._graph.remove(*steps, drop_bookkeeping=True)

    def finish(self, adding: Sequence[tuple[Node, RestoreSpec]] = ()) -> list[Node]:
        """Reads all entries in one op, and drops the others from the checkpoint.

        Each of `adding` is restored into its resource variable; the new steps are returned.
        """
        self._root.control_inputs = tuple(self.steps)
        for reader in self._readers:
            move_waiters(reader, reader.control_inputs)
        needed = ancestors([self._root])
        kept = [v for v in self._entries if any(reader in needed for reader in v.consumers)]
        entries = [*(self._entries[value] for value in kept), *(entry for _, entry in adding)]
        if not self._reads_unknown_entries(needed):
            checkpoint = checkpoint_of(self._model)
            names = {entry.name for entry in entries}
            checkpoint.drop([key for key in checkpoint.keys() if key not in names])  # noqa: SIM118
        is_one_op = [reader.op for reader in self._readers] == ["RestoreV2"]
        if not entries or (is_one_op and not adding and len(kept) == len(self._entries)):
            return []
        values = add_reader(self._filename, entries)
        for old, new in zip(kept, values, strict=False):
            old.redirect(new)
        steps = [
            self._graph.add("AssignVariableOp", [*v.outputs, value], name=f"{v.name}/restore")
            for (v, _), value in zip(adding, values[len(kept) :], strict=True)
        ]
        self._root.add_control_inputs(steps)
        return steps

    def _inline_calls(self) -> None:
        pending = list(filter(None, map(plain_call, ancestors([self._root]))))
        if pending:
            inliner = Inliner(self._model)
            for call in pending:
                with contextlib.suppress(EditError):  # The call is then one opaque step.
                    copies = inliner.inline(call).values()
                    pending += filter(None, (plain_call(n) for n in copies if not n.is_removed))

    def _parse(self, node: Node) -> bool:
        specs = restore_specs(node)
        if not specs or node.inputs[0].source is not self._filename.source:
            return False
        self._entries.update(specs)
        return True

    def _reads_unknown_entries(self, needed: Iterable[Node]) -> bool:
        filename = self._filename.source
        others = (node for node in needed if node not in self._readers and node.op != "Identity")
        return any(v.source is filename for node in others for v in node.inputs)
