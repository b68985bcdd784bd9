"""`graphrewrite draw MODEL OUT`"""

from __future__ import annotations

import argparse
from pathlib import Path

from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.model import Model
from graphrewrite.views.drawing import dot, sketching
from graphrewrite.views.drawing.collapsing import DEFAULT_MAX_VERTICES, collapsed
from graphrewrite.views.drawing.sketch import Sketch
from graphrewrite.views.finding import find_function
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_outside_input

_FORMATS = ("svg", "png", "dot")
_DEFAULT_DEPTH = 3
_MIN_NODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    parser.add_argument("output", metavar="OUT", help="a .svg, .png or .dot file")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--signature", metavar="KEY", help="default: serving_default, if it exists")
    part.add_argument("--function", metavar="NAME", help="draw one function")
    part.add_argument("--all", action="store_true", help="also what only saves or initializes")
    parser.add_argument("--around", metavar="NODE", help="draw only what is near a node or tensor")
    parser.add_argument(
        "--depth", type=int, metavar="N", help=f"how near, in edges (default: {_DEFAULT_DEPTH})"
    )
    parser.add_argument(
        "--max_nodes",
        type=int,
        default=DEFAULT_MAX_VERTICES,
        metavar="N",
        help="collapse a larger graph by name scope (default: %(default)s)",
    )
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    format = Path(args.output).suffix.lower().removeprefix(".")
    _check_flags(args, format)
    with terminal.progress("Reading the model") as say, collector_paused():
        model = common.load_model(args.model, args)
        check_outside_input(model, args.output)
        atomic.check_writable(args.output)
        sketch = collapsed(_sketch(model, args), args.max_nodes)
        say("Laying out the drawing")
        source = dot.to_dot(sketch)
        picture = source.encode() if format == "dot" else dot.render(source, format)
    atomic.write_file(args.output, picture)
    common.print_text(f"Wrote {args.output}")
    if any(vertex.role == "group" for vertex in sketch.vertices):
        common.print_text("It is collapsed. --around, --function or --max_nodes show more.")
    return Exit.OK


def _check_flags(args: argparse.Namespace, format: str) -> None:
    if format not in _FORMATS:
        raise UsageError(f"The name of a drawing ends in .svg, .png or .dot, unlike {args.output}.")
    if args.depth is not None and (args.around is None or args.depth < 0):
        raise UsageError("--depth goes with --around, and cannot be negative.")
    if args.around is not None and args.signature is not None:
        raise UsageError(
            "--around looks in all signatures. Give a longer address, not --signature."
        )
    if args.max_nodes < _MIN_NODES:
        raise UsageError(f"--max_nodes must be at least {_MIN_NODES}.")


def _sketch(model: Model, args: argparse.Namespace) -> Sketch:
    graph = model.graph if args.function is None else find_function(model, args.function)
    if args.around is not None:
        depth = _DEFAULT_DEPTH if args.depth is None else args.depth
        return sketching.sketch_around(graph, args.around, depth)
    if args.all or args.function is not None:
        return sketching.sketch_graph(graph)
    return sketching.sketch_outputs(model, args.signature)
