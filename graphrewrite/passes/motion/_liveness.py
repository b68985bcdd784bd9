"""Finds the tensors of which only some positions can reach an output."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from graphrewrite import Context, Graph, Node, ops
from graphrewrite.passes.motion._masks import Demand, FactorMask, Masks, ScoreMask
from graphrewrite.passes.motion._picks import PICKING_OPS, pick_of
from graphrewrite.passes.motion._regions import Use, is_private, may_fail
from graphrewrite.passes.motion._rows import Rows, operands_of
from graphrewrite.passes.motion._sizes import dims_of, is_broadcast_of, reads_only_shape

_POSITIONS = Rows(1, 0)


@dataclass
class Sequence:
    """Tensors of which the same positions are live: those that any of the demands names."""

    rows: dict[Node, Rows] = field(default_factory=dict)
    demands: dict[Demand, set[int | None]] = field(default_factory=dict)
    """For a mask of scores, the axes of its queries; None where all queries are live."""


class Liveness:
    """A backward analysis. Demands that reach one tensor are merged, as in a union-find."""

    def __init__(self, graph: Graph, masks: Masks, ctx: Context) -> None:
        self._masks, self._ctx = masks, ctx
        # What is not listed in these two is live at every position.
        self._of_use: dict[Use, dict[Rows, Demand]] = {}
        self._of_node: dict[Node, dict[Rows, Demand]] = {}
        self._parents: dict[Hashable, Demand] = {}
        self._demands: dict[Demand, None] = {}
        self._softmaxes: dict[Node, ScoreMask] = {}
        self.read_in_full: list[Node] = []
        """The masked self-attentions whose result is needed at every position."""
        for node in reversed(graph.sorted()):
            if node in masks.computed and node.outputs and not node.can_be_fed:
                self._visit(node)

    def sequences(self) -> list[Sequence]:
        found = {self._root(demand): Sequence() for demand in self._demands}
        for demand in self._demands:
            found[self._root(demand)].demands[demand] = set()
        for node, mask in self._softmaxes.items():
            root = self._root(mask)
            live = self._of_node.get(node, {}) if node.op == "Softmax" else {}
            axes = [r.axis for r, each in live.items() if self._root(each) == root and not r.flat]
            queries = next((axis for axis in axes if axis != mask.keys), None)
            found[root].demands[mask].add(queries)
        for node, live in reversed(self._of_node.items()):
            if len(live) == 1 and node not in self._masks.applying:
                ((rows, demand),) = live.items()
                found[self._root(demand)].rows[node] = rows
        return list(found.values())

    def _visit(self, node: Node) -> None:
        live = self._needed_by_readers(node)
        if live:
            self._of_node[node] = live
        for rows, demand in live.items():
            for slot, own in self._operand_rows(node, rows).items():
                self._of_use.setdefault((node, slot), {})[own] = demand
        for slot, rows, demand in self._demands_of(node, live):
            if rows not in self._of_use.setdefault((node, slot), {}):
                self._of_use[node, slot][rows] = demand
                self._demands[demand] = None

    def _operand_rows(self, node: Node, rows: Rows) -> dict[int, Rows]:
        """By slot, the inputs whose positions matter only to the same ones of the result."""
        if node.op == "BroadcastTo" and not rows.flat:
            old, new = (self._ctx.shape(v).dims or () for v in (node.inputs[0], node.outputs[0]))
            if len(old) == len(new) > max(rows.axes) and all(old[a] != 1 for a in rows.axes):
                return {0: rows}
        operands = operands_of(node, rows, self._ctx) or {}
        return {
            slot: operand.rows
            for slot, operand in operands.items()
            if not may_fail(node) or (node.op in ops.GATHERS and slot == 0)
            # The rows of a merged axis that is broadcast do not lie where they seem to.
            if operand.rows and not (rows.flat and operand.may_broadcast)
        }

    def _needed_by_readers(self, node: Node) -> dict[Rows, Demand]:
        uses = [u for value in node.outputs for u in value.uses if not reads_only_shape(u[0])]
        each = [self._of_use.get(use) for use in uses]
        if not each or not all(each) or not is_private(node, self._ctx):
            return {}
        first, *others = filter(None, each)
        live = {rows: d for rows, d in first.items() if all(rows in other for other in others)}
        for rows, demand in live.items():
            for other in others:
                if (ours := self._root(demand)) != (theirs := self._root(other[rows])):
                    self._parents[theirs] = ours
        return live

    def _root(self, demand: Demand) -> Demand:
        while demand in self._parents:
            demand = self._parents[demand]
        return demand

    def _demands_of(
        self, node: Node, live: dict[Rows, Demand]
    ) -> Iterator[tuple[int, Rows, Demand]]:
        """The inputs of which a node needs only some positions, whatever is read of its result."""
        ctx, masks = self._ctx, self._masks
        if node.op in ("Softmax", "Max"):
            if mask := masks.of_scores(node):
                self._softmaxes[node] = mask
                self._demands[mask] = None
                dims = dims_of(node.inputs[0], ctx)
                is_self_attention = mask.rank > 2 and is_broadcast_of(dims[-1], dims[-2], ctx)
                if node.op == "Softmax" and is_self_attention and not live:
                    self.read_in_full.append(node)
                yield 0, Rows(mask.keys, 0), mask
        elif node.op in PICKING_OPS:
            pick = pick_of(node, ctx) if (ctx.shape(node.inputs[0]).rank or 0) > 2 else None
            is_computed = any(value.node in masks.computed for value in node.inputs[1:])
            if pick and pick.rows.axis and not is_computed:
                yield 0, Rows(pick.rows.axis, 0), pick
        elif node.op in ("Mul", "Select", "SelectV2") and _POSITIONS not in live:
            yield from self._masked_operands(node)
        elif node.op in ops.MATMULS | {"Einsum"}:
            yield from self._weighted_operands(node)

    def _masked_operands(self, node: Node) -> Iterator[tuple[int, Rows, Demand]]:
        ctx, masks = self._ctx, self._masks
        if node.op == "Mul" and any(value.constant for value in node.inputs):
            return
        if (ctx.shape(node.outputs[0]).rank or 0) < 3:
            return
        operands = operands_of(node, _POSITIONS, ctx) or {}
        whole = [slot for slot, operand in operands.items() if operand.rows == _POSITIONS]
        for slot in whole:
            if node.op != "Mul":
                if slot and 0 in whole and masks.is_mask(node.inputs[0]):
                    yield slot, _POSITIONS, FactorMask(node.inputs[0], 1, is_inverted=slot == 2)
            elif 1 - slot in whole and node.inputs[slot].node in masks.computed:
                factor = node.inputs[1 - slot]
                # Only one of two factors may rely on the other's zeros.
                if mask := masks.zeros_of(factor, _POSITIONS):
                    yield slot, _POSITIONS, mask
                    return

    def _weighted_operands(self, node: Node) -> Iterator[tuple[int, Rows, Demand]]:
        """The values of an attention, or what a product with a mask pools."""
        if len(node.inputs) != 2 or any(value.constant for value in node.inputs):
            return
        axes = self._ctx.axes(node)
        if axes is None or not all(axes.inputs) or axes.inputs[0][0] != axes.inputs[1][0]:
            return
        summed = [label for label in axes.inputs[0][1:] if axes.kind(label) == "reduced"]
        for label in (label for label in summed if label in axes.inputs[1]):
            rows = [Rows(labels.index(label), 0) for labels in axes.inputs]
            for slot in (1, 0):
                if mask := self._masks.zeros_of(node.inputs[1 - slot], rows[1 - slot]):
                    yield slot, rows[slot], mask
                    return
