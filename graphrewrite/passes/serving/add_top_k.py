from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Shape,
    UsageError,
    Value,
)
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.types.attr_names import OUTPUT_SHAPES
from graphrewrite.ir.types.shapes import completed
from graphrewrite.loaders.text import read_text
from graphrewrite.passes.serving._endpoints import find_key, update_endpoint
from graphrewrite.transforms.warmup.retry import retries_warmup

_KEYS = ("top_scores", "top_indices", "top_labels")


@dataclass(frozen=True, kw_only=True)
class AddTopK(ModelPass):
    """Adds the best classes of an output as `top_scores`, `top_indices` and `top_labels`.

    The classes lie along the last axis, and the best comes first. Every signature that has the
    output is edited, and keeps its old outputs. The labels become part of the graph, so their file
    is not needed afterwards.

    Options:
        output: The key of the scores; in a bare graph, their tensor.
        k: How many classes to return.
        labels: A text file with one label a line, or a list of labels, one for each class. Blank
            lines count only if the number of classes needs them. Without it there is no
            `top_labels`.
        softmax: Takes the output for logits, and makes `top_scores` their softmax over all classes.
            The output itself stays as it is.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    output: str
    k: int
    labels: str | os.PathLike[str] | Sequence[str] | None = None
    softmax: bool = False

    @retries_warmup
    def run(self, model: Model, ctx: Context) -> None:
        if self.k < 1:
            raise UsageError(f"k must be at least 1, not {self.k}.")
        found = find_key(model, "outputs", self.output)
        for endpoint in found:
            taken = model.graph if endpoint.key is None else endpoint.top.outputs
            if key := next((key for key in _KEYS if key in taken), None):
                raise UsageError(f"There is already a '{key}' in {endpoint}. Rename it first.")
        shapes = {tensor.values[0]: self._shape(tensor, ctx) for tensor in found.values()}
        labels = {scores: self._labels(_classes(shape)) for scores, shape in shapes.items()}
        added = {scores: self._build(scores, shapes[scores], labels[scores]) for scores in shapes}
        for endpoint, tensor in found.items():
            update_endpoint(model, endpoint.key, outputs=added[tensor.values[0]])

    def _shape(self, tensor: IOTensor, ctx: Context) -> Shape:
        (scores,), shape = tensor.values, tensor.shape
        if not scores.dtype or not (scores.dtype.is_floating or scores.dtype.is_integer):
            raise UsageError(f"The output '{self.output}' is {scores.dtype}, so it has no scores.")
        if self.softmax:
            self._check_logits(scores, ctx)
        if _classes(shape) is None:
            shape = completed(shape, ctx.shape(scores, trust_batch_size=True))
        if shape.rank == 0:
            raise UsageError(f"The output '{self.output}' is a scalar, so it has no classes.")
        if (classes := _classes(shape)) is not None and self.k > classes:
            raise UsageError(f"k is {self.k}, but '{self.output}' has only {classes} classes.")
        return shape

    def _check_logits(self, scores: Value, ctx: Context) -> None:
        if scores.dtype and not scores.dtype.is_floating:
            raise UsageError(f"softmax needs floats, and '{self.output}' is {scores.dtype}.")
        if any(v.node.op == "Softmax" for v in ctx.aliases(scores, direction="backward").values):
            ctx.warn(f"'{self.output}' is a softmax already, and top_scores now takes a second.")

    def _labels(self, classes: int | None) -> list[str] | None:
        if self.labels is None:
            return None
        if isinstance(self.labels, str | os.PathLike):
            labels = _read_labels(Path(self.labels), classes)
        else:
            labels = list(self.labels)
        if classes is not None and len(labels) != classes:
            raise UsageError(
                f"There are {len(labels)} labels, but '{self.output}' has {classes} classes."
            )
        if len(labels) < self.k:
            raise UsageError(f"k is {self.k}, but there are only {len(labels)} labels.")
        return labels

    def _build(self, scores: Value, shape: Shape, labels: list[str] | None) -> dict[str, Value]:
        b = Builder(scores.node.graph)
        k = b.constant(self.k, name="top_k/k")
        results = list(b.TopKV2(scores, k, name="top_k/TopKV2"))
        if self.softmax:  # The logits still give the order, since small probabilities round to 0.
            results[0], _ = b.TopKV2(b.Softmax(scores, name="top_k/Softmax"), k, name="top_k/best")
        if labels is not None:
            table = b.constant(labels, DType.STRING, name="top_k/labels")
            results.append(b.GatherV2(table, results[1], 0, name="top_k/GatherV2"))
            if _classes(shape) is None:
                classes = b.StridedSlice(b.Shape(scores), [-1], [0], [1], shrink_axis_mask=1)
                message = f"The number of classes is not that of the {len(labels)} labels:"
                check = b.Assert(b.Equal(classes, len(labels)), [b.constant(message), classes])
                results[-1].node.add_control_inputs([check])
        best = Shape(None if shape.dims is None else (*shape.dims[:-1], self.k))
        outputs = {
            k: b.Identity(v, name=f"top_k/{k}") for k, v in zip(_KEYS, results, strict=False)
        }
        for value in outputs.values():
            value.node.attrs[OUTPUT_SHAPES] = [best]
        return outputs


def _classes(shape: Shape) -> int | None:
    return shape.dims[-1] if shape.dims else None


def _read_labels(path: Path, classes: int | None) -> list[str]:
    lines = [line.strip() for line in read_text(path).rstrip().split("\n")]
    return lines if len(lines) == classes else list(filter(None, lines))
