"""`inspect`: what is in a model, and which passes would change it."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite import progress
from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.query.printer import format_graph
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, open_models
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.dry_run import forecast, passes_without_options
from graphrewrite.views.advice import advise
from graphrewrite.views.finding import find_function, find_tensors
from graphrewrite.views.results import Inspection, Listing, TensorSearch
from graphrewrite.views.summary import summarize

# Like the approximate passes they change nearly any model, and each change costs another copy.
_NOT_TRIED = {
    *("add_signature", "add_warmup", "compile_with_xla", "obfuscate_names"),
    *("remove_control_dependencies", "sort_by_execution_order", "strip_unused_nodes"),
    *("parse_examples", "unparse_examples"),
}


@collector_paused()
def inspect(
    model: ModelOrPath,
    *,
    find: str | None = None,
    function: str | None = None,
    nodes: bool = False,
    infer_shapes: bool = False,
    all: bool = False,
    plugins: Sequence[str] = (),
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Inspection | TensorSearch | Listing:
    """Shows what is in a model, which passes would change it, and what to try next.

    In place of that, `find` lists the tensors that match a pattern, with `infer_shapes` by
    TensorFlow's shape functions; `function` prints one function, and `nodes` the whole model.
    `all` cuts no list short. The passes of `plugins` are tried too.
    """
    if (find is not None) + (function is not None) + nodes > 1:
        raise UsageError("Give only one of find, function and nodes.")
    if infer_shapes and find is None:
        raise UsageError("--infer_shapes goes with --find. For all tensors, give --find='*'.")
    table = PassTable(plugins)
    [model] = open_models([model], tags, inputs, outputs, op_libraries)
    if find is not None:
        progress.report("Searching")
        found = find_tensors(model, find, infer_shapes=infer_shapes)
        return TensorSearch(tensors=found, _are_inferred=infer_shapes, _in_full=all)
    if nodes or function is not None:
        graphs = model.graphs if function is None else [find_function(model, function)]
        return Listing(graphs={graph.name: format_graph(graph) for graph in graphs})

    summary = summarize(model)
    progress.report("Trying the passes")
    passes = passes_without_options(_worth_trying(table))
    forecasts = forecast(model, passes)
    return Inspection(
        _summary=summary,
        _forecasts=[(step, forecasts[step.name]) for step in passes],
        advice=list(advise(model, summary, forecasts)),
        _in_full=all,
    )


def _worth_trying(table: PassTable) -> list[type[Step]]:
    """Not the passes of installed packages, which may be slow to import."""
    built_in = (table.built_in[name] for name in table.built_in if name not in _NOT_TRIED)
    return [*(s for s in built_in if s.guarantee != "approximate"), *table.plugged_in.values()]
