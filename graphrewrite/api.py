"""The functions that join loaders, passes and writers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from graphrewrite import input_files
from graphrewrite.ir.model import Model, require_model
from graphrewrite.loaders.loading import Names, from_proto
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.base import Step, options_of, passes_in
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.pipeline.syntax import parse_pipeline
from graphrewrite.runtime.schema import Proto

Pipeline: TypeAlias = str | Step | Sequence[str | Step]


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


def resolve_pipeline(passes: Pipeline, *, plugins: Sequence[str] = ()) -> list[Step]:
    table = PassTable(plugins)
    steps: list[Step] = []
    items = passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    for item in items:
        steps += parse_pipeline(item, table) if isinstance(item, str) else [item]
    input_files.add(*_path_options(steps))
    return steps


def _path_options(steps: Sequence[Step]) -> Iterator[object]:
    """The values of the options whose annotation allows a `Path` or an `os.PathLike`."""
    for step in passes_in(steps):
        for option in options_of(type(step)):
            if re.search(r"\bPath(Like)?\b", str(option.type)):
                yield getattr(step, option.name)
