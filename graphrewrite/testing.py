"""The contract that every pass keeps, as one assertion for a pass's tests."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from dataclasses import replace

from graphrewrite.api.rewrite import run
from graphrewrite.errors import UsageError
from graphrewrite.execution.options import Feeds, Options
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import Names, from_proto, load
from graphrewrite.passes.registry import Pipeline, resolve_pipeline
from graphrewrite.pipeline.base import Step, passes_in
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.verification.verifier import compare_models

__all__ = ["assert_pass_contract"]

_UNKNOWN_OP = "GraphrewriteUnknownOp"


def assert_pass_contract(
    source: str | os.PathLike[str] | Proto,
    passes: Pipeline,
    *,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    feeds: Feeds | None = None,
    verify: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
) -> Model:
    """Runs passes on a model, given as a path or a message, and returns the result.

    Raises AssertionError if the check finds a new error. Unless a pass's guarantee is `edit`, the
    interface and unknown ops must also survive, a second run must change nothing, and TensorFlow
    must compute the same values. `verify=False` is for a model that cannot run here.

    `rtol`, `atol`, `min_cosine` and `min_top1` bound the error of `approximate` passes, and mean
    what they do in `graphrewrite.verify`. The other passes keep the default tolerance.
    """

    def open_model() -> Model:
        opener: Callable[..., Model] = load if isinstance(source, str | os.PathLike) else from_proto
        return opener(source, tags=tags, inputs=inputs, outputs=outputs)

    steps = resolve_pipeline(passes)
    strict = Options(feeds=feeds)
    bounded = replace(strict, rtol=rtol, atol=atol, min_cosine=min_cosine, min_top1=min_top1)
    if any(bound is not None for bound in (rtol, atol, min_cosine, min_top1)) and not any(
        map(_is_approximate, steps)
    ):
        raise UsageError("Only a pass whose guarantee is 'approximate' takes a bound on its error.")
    original, model = open_model(), open_model()
    comparisons = []
    before = original
    for is_approximate, group in itertools.groupby(steps, _is_approximate):
        run(model, list(group))
        after = model.copy()
        comparisons.append((before, after, bounded if is_approximate else strict))
        before = after
    _require(not _errors(model) - _errors(original), f"the check fails: {model.check()}")
    if all(step.guarantee != "edit" for step in passes_in(steps)):
        _require(_interface(model) == _interface(original), "the interface changed")
        _assert_unknown_ops_survive(open_model(), steps)
        with shared_worker():
            for before, after, options in comparisons if verify else ():
                result = compare_models(before, after, options)
                _require(bool(result), f"TensorFlow does not confirm the rewrite:\n{result}")
        changed = [entry.name for entry in run(model, steps).passes if entry.changed]
        _require(not changed, f"a second run changes the model again: {', '.join(changed)}")
    return model


def _is_approximate(step: Step) -> bool:
    return any(each.guarantee == "approximate" for each in passes_in([step]))


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _errors(model: Model) -> set[str]:
    return {problem.kind for problem in model.check() if problem.severity == "error"}


def _interface(model: Model) -> object:
    signatures = {
        (key, side, name): (tensor.dtype, tensor.shape, [value.name for value in tensor.values])
        for key, signature in model.signatures.items()
        for side, tensors in enumerate((signature.inputs, signature.outputs))
        for name, tensor in tensors.items()
    }
    declared = [(value.name, value.dtype) for value in (*model.inputs, *model.outputs)]
    return model.tags, signatures, declared, [node.name for node in model.targets]


def _assert_unknown_ops_survive(model: Model, steps: list[Step]) -> None:
    """Has an unknown op read each node of the top graph, and runs the passes on that."""
    if model.kind != "graph_def":
        return  # The others would lose their checkpoints on the way through a message.
    message = model.to_proto()
    outputs = [value.name for value in model.outputs] + [node.name for node in model.targets]
    for index, node in enumerate(node for node in model.graph if node.outputs):
        outputs.append(f"unknown_reader_{index}")
        message.node.add(name=outputs[-1], op=_UNKNOWN_OP, input=[node.name])
    probed = from_proto(message, inputs=[value.name for value in model.inputs], outputs=outputs)
    before = len(list(probed.graph.find(_UNKNOWN_OP)))
    run(probed, steps)
    survivors = [node for node in probed.graph.find(_UNKNOWN_OP) if len(node.inputs) == 1]
    _require(len(survivors) == before, "an unknown op was removed or lost its input")
    probed.to_proto()
