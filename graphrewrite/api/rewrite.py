"""`run` and `rewrite`: apply a pipeline to a model or to a message."""

from __future__ import annotations

from graphrewrite.ir.model import Model, require_model
from graphrewrite.loaders.loading import Names, from_proto
from graphrewrite.passes.registry import Pipeline, resolve_pipeline
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.schema import Proto


def run(model: Model, passes: Pipeline = "prepare") -> Report:
    """Edits a model in place. `passes` is pipeline text, or a list of passes."""
    require_model(model)
    return run_pipeline(model, resolve_pipeline(passes))


def rewrite(
    message: Proto,
    passes: Pipeline = "prepare",
    *,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
) -> Proto:
    """A rewritten copy of a GraphDef, MetaGraphDef or SavedModel message."""
    steps = resolve_pipeline(passes)
    model = from_proto(message, tags=tags, inputs=inputs, outputs=outputs)
    run_pipeline(model, steps)
    return model.to_proto()
