"""`diff`: compares the files of two models."""

from __future__ import annotations

from graphrewrite import progress
from graphrewrite.gc_pause import collector_paused
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models
from graphrewrite.views.difference import compare
from graphrewrite.views.results import Diff


@collector_paused()
def diff(
    a: ModelOrPath,
    b: ModelOrPath,
    *,
    all: bool = False,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Diff:
    """Compares the contents of two models' files. `all` prints every change, uncut."""
    before, after = open_models([a, b], tags, inputs, outputs, op_libraries)
    progress.report("Comparing")
    return Diff(_changes=compare(before, after), _in_full=all)
