"""`draw`: a graph as a picture."""

from __future__ import annotations

from pathlib import PurePath

from graphrewrite import input_files, progress, urls
from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.loaders.loading import ModelOrPath, Names, OpLibraries, PathLike, open_models
from graphrewrite.views.drawing import sketching
from graphrewrite.views.drawing.collapsing import DEFAULT_MAX_VERTICES, collapsed
from graphrewrite.views.finding import find_function
from graphrewrite.views.results import Drawing
from graphrewrite.writers import atomic
from graphrewrite.writers.extra_files import check_extra_file

DEFAULT_DEPTH = 3

_DRAWING_FORMATS = ("svg", "png", "dot")
_MIN_NODES = 10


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


def _drawing_format(output: PathLike) -> str:
    format = PurePath(urls.redacted(output)).suffix.lower().removeprefix(".")
    if format not in _DRAWING_FORMATS:
        raise UsageError(f"The name of a drawing ends in .svg, .png or .dot, unlike {output}.")
    return format
