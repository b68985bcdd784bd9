from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import Builder, Context, DType, Graph, GraphPass, Guarantee, Node, Shape, Value
from graphrewrite.passes.lowering._shared import operands

_DEAD = np.finfo(np.float32).min
"""The score of a candidate that can no longer be chosen, and of an empty place in the result.

It is finite, since tf2onnx selects by multiplying with 0 and 1.
"""


@dataclass(frozen=True, kw_only=True)
class LowerCombinedNms(GraphPass):
    """Rewrites CombinedNonMaxSuppression as a loop that picks one detection of each image per step.

    Each step takes the best candidate that is left, and rules out those of its class that overlap
    it. The numbers of boxes and classes, and the limits on detections, must be constant. Of equal
    scores the lowest class and box win, where the kernel's choice is unspecified.

    Options:
        shared_boxes: Also rewrite an op whose classes share their boxes. ONNX has a faster op for
            that.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    shared_boxes: bool = True

    def run(self, graph: Graph, ctx: Context) -> None:
        for node in graph.find("CombinedNonMaxSuppression"):
            with ctx.attempt(node):
                boxes = ctx.shape(operands(node, ctx)[0]).dims or ()
                if self.shared_boxes or boxes[2:3] != (1,):
                    node.forward(*_Suppression(node, ctx).results())
                    ctx.count("CombinedNonMaxSuppression")


class _Suppression:
    """A candidate is a class and a box, numbered `class * box_count + box`."""

    def __init__(self, node: Node, ctx: Context) -> None:
        boxes, scores, per_class, total, self._max_overlap, _ = node.inputs
        sizes = [
            *(ctx.shape(boxes).dims or [None] * 4)[2:3],
            *(ctx.shape(scores).dims or [None] * 3)[1:],
            per_class.literal,
            total.literal,
        ]
        are_known = len(sizes) == 5 and all(isinstance(n, int) and n > 0 for n in sizes)
        ctx.require(are_known, "its numbers of boxes, classes or detections vary")
        self._box_sets, self._box_count, self._classes, self._per_class, self._total = sizes
        if node.attrs["pad_per_class"]:
            self._total = min(self._total, self._per_class * self._classes)
        self._node, self._batch = node, (ctx.shape(scores).dims or [None])[0]

    def results(self) -> list[Value]:
        node, b = self._node, Builder(self._node)
        boxes, scores, *_, least_score = node.inputs
        self._boxes = b.Transpose(boxes, [0, 2, 1, 3])
        scores = b.Transpose(scores, [0, 2, 1])
        live = b.SelectV2(b.Greater(scores, least_score), scores, _DEAD)
        batch = b.StridedSlice(b.Shape(scores), [0], [1], [1], shrink_axis_mask=1)
        places = [batch, self._total]
        # tf2onnx takes the first two variables of any loop for a counter and its limit.
        state = [
            0,
            -1,
            0,
            live,
            b.Fill([batch, self._classes], 0),
            b.Fill(places, 0),
            b.Fill(places, _DEAD),
        ]
        rows = [[self._classes, self._box_count], [self._classes], [self._total], [self._total]]
        shapes = [*[Shape([])] * 3, *(Shape([self._batch, *row]) for row in rows)]
        *_, chosen, scores = b.while_loop(self._goes_on, self._step, state, output_shapes=shapes)

        is_valid = b.Greater(scores, _DEAD)
        all_boxes = b.Reshape(self._boxes, [-1, self._box_sets * self._box_count, 4])
        rows = b.FloorMod(chosen, self._box_sets * self._box_count)
        found = b.GatherV2(all_boxes, rows, 1, batch_dims=1)
        if node.attrs["clip_boxes"]:
            found = b.Maximum(b.Minimum(found, 1), 0)
        classes = b.Cast(b.FloorDiv(chosen, self._box_count), DstT=DType.FLOAT32)
        return [
            b.SelectV2(b.ExpandDims(is_valid, 2), found, 0),
            b.SelectV2(is_valid, scores, 0),
            b.SelectV2(is_valid, classes, 0),
            b.Sum(b.Cast(is_valid, DstT=DType.INT32), 1),
        ]

    def _goes_on(self, b: Builder, *state: Value) -> Any:
        step, live = state[2:4]
        return b.LogicalAnd(b.Less(step, self._total), b.Greater(b.Max(live, [0, 1, 2]), _DEAD))

    def _step(self, b: Builder, counter: Value, limit: Value, *state: Value) -> list[Value]:
        step, live, counts, chosen, scores = state
        flat = b.Reshape(live, [-1, self._classes * self._box_count])
        best = b.ExpandDims(b.ArgMax(flat, 1, output_type=DType.INT32), 1)
        label, box = b.FloorDiv(best, self._box_count), b.FloorMod(best, self._box_count)
        is_its_class = b.Equal(label, np.arange(self._classes))
        counts = b.AddV2(counts, b.Cast(is_its_class, DstT=DType.INT32))

        rivals = self._boxes
        if self._box_sets > 1:
            rivals = b.GatherV2(rivals, label, 1, batch_dims=1)
        rivals = b.Reshape(rivals, [-1, self._box_count, 4])
        overlaps = _overlaps(b, b.GatherV2(rivals, box, 1, batch_dims=1), rivals)
        is_covered = b.LogicalOr(
            b.Greater(overlaps, self._max_overlap), b.Equal(box, np.arange(self._box_count))
        )
        is_out = b.LogicalOr(
            b.LogicalAnd(b.ExpandDims(is_its_class, 2), b.ExpandDims(is_covered, 1)),
            b.ExpandDims(b.GreaterEqual(counts, self._per_class), 2),
        )
        is_its_place = b.Equal(step, np.arange(self._total)[None])
        return [
            b.AddV2(counter, 1),
            limit,
            b.AddV2(step, 1),
            b.SelectV2(is_out, _DEAD, live),
            counts,
            b.SelectV2(is_its_place, best, chosen),
            b.SelectV2(is_its_place, b.Max(flat, 1, keep_dims=True), scores),
        ]


def _overlaps(b: Builder, one: Value, others: Value) -> Any:
    """Intersection over union. A box may give its corners in any order."""

    def corners(boxes: Value) -> tuple[Value, Value]:
        first, second = b.Split(2, boxes, num_split=2)
        return b.Minimum(first, second), b.Maximum(first, second)

    def area(low: Value, high: Value) -> Any:
        return b.Prod(b.Maximum(b.Sub(high, low), 0), 2)

    (low, high), (lows, highs) = corners(one), corners(others)
    shared = area(b.Maximum(low, lows), b.Minimum(high, highs))
    union = b.Sub(b.AddV2(area(low, high), area(lows, highs)), shared)
    return b.RealDiv(shared, b.SelectV2(b.Greater(shared, 0), union, 1))
