"""`inspect`, `diff` and `draw`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from graphrewrite import input_files, progress, urls
from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.query.printer import format_graph
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, PathLike, open_models
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.dry_run import forecast, passes_without_options
from graphrewrite.views.advice import advise
from graphrewrite.views.difference import compare
from graphrewrite.views.drawing import sketching
from graphrewrite.views.drawing.collapsing import DEFAULT_MAX_VERTICES, collapsed
from graphrewrite.views.finding import find_function, find_tensors
from graphrewrite.views.results import Diff, Drawing, Inspection, Listing, TensorSearch
from graphrewrite.views.summary import summarize
from graphrewrite.writers import atomic
from graphrewrite.writers.extra_files import check_extra_file

DEFAULT_DEPTH = 3

_DRAWING_FORMATS = ("svg", "png", "dot")
# Like the approximate passes they change nearly any model, and each change costs another copy.
_NOT_TRIED = {
    *("add_signature", "add_warmup", "compile_with_xla", "obfuscate_names"),
    *("remove_control_dependencies", "sort_by_execution_order", "strip_unused_nodes"),
}
# These change most exports. Tried last, they leave one copy, indexed once, to all the others.
_TRIED_LAST = {
    *("add_default_attrs", "assign_const_devices", "clear_devices", "freeze_variables"),
    *("inline_functions", "merge_duplicates", "prune", "remove_identities"),
}
_MIN_NODES = 10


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
    forecasts = forecast(model, sorted(passes, key=lambda step: step.name in _TRIED_LAST))
    return Inspection(
        _summary=summary,
        _forecasts=[(step, forecasts[step.name]) for step in passes],
        advice=list(advise(model, summary, forecasts)),
        _in_full=all,
    )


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
    """Compares what two models' files say. `all` prints every change, uncut."""
    before, after = open_models([a, b], tags, inputs, outputs, op_libraries)
    progress.report("Comparing")
    return Diff(_changes=compare(before, after), _in_full=all)


@collector_paused()
@input_files.protected
def draw(
    model: ModelOrPath,
    output: PathLike | None = None,
    *,
    signature: str | None = None,
    function: str | None = None,
    all: bool = False,
    around: str | None = None,
    depth: int | None = None,
    max_nodes: int = DEFAULT_MAX_VERTICES,
    tags: Names | None = None,
    inputs: Names = (),
    outputs: Names = (),
    op_libraries: OpLibraries = (),
) -> Drawing:
    """Draws a graph, for a notebook or into `output`, a .svg, .png or .dot file.

    It shows what one `signature` needs, one `function`, or `all` of the top graph; with `around`,
    only what is at most `depth` edges from that node. Above `max_nodes`, name scopes are collapsed.
    """
    from graphrewrite.views.drawing import dot  # The other commands do without Graphviz.

    format = None if output is None else _drawing_format(output)
    if (signature is not None) + (function is not None) + all > 1:
        raise UsageError("Give only one of signature, function and all.")
    if depth is not None and (around is None or depth < 0):
        raise UsageError("--depth goes with --around, and cannot be negative.")
    if around is not None and signature is not None:
        raise UsageError(
            "--around looks in all signatures. Give a longer address, not --signature."
        )
    if max_nodes < _MIN_NODES:
        raise UsageError(f"--max_nodes must be at least {_MIN_NODES}.")
    [model] = open_models([model], tags, inputs, outputs, op_libraries)
    if output is not None:
        check_extra_file(model, output, "The drawing")

    graph = model.graph if function is None else find_function(model, function)
    if around is not None:
        sketch = sketching.sketch_around(graph, around, DEFAULT_DEPTH if depth is None else depth)
    elif all or function is not None:
        sketch = sketching.sketch_graph(graph)
    else:
        sketch = sketching.sketch_outputs(model, signature)
    sketch = collapsed(sketch, max_nodes)
    source = dot.to_dot(sketch)
    if output is not None and format is not None:
        progress.report("Laying out the drawing")
        atomic.write_file(
            output, source.encode() if format == "dot" else dot.render(source, format)
        )
    return Drawing(
        source=source,
        nodes=len(sketch.vertices),
        edges=len(sketch.edges),
        is_collapsed=any(vertex.role == "group" for vertex in sketch.vertices),
        output=None if output is None else urls.redacted(output),
    )


def _worth_trying(table: PassTable) -> list[type[Step]]:
    """Not the passes of installed packages, which may be slow to import."""
    built_in = (step for name, step in table.built_in.items() if name not in _NOT_TRIED)
    return [*(s for s in built_in if s.guarantee != "approximate"), *table.plugged_in.values()]


def _drawing_format(output: PathLike) -> str:
    format = PurePath(urls.redacted(output)).suffix.lower().removeprefix(".")
    if format not in _DRAWING_FORMATS:
        raise UsageError(f"The name of a drawing ends in .svg, .png or .dot, unlike {output}.")
    return format
