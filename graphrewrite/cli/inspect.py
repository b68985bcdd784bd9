"""`graphrewrite inspect MODEL`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.errors import UsageError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.query.printer import format_graph
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.dry_run import forecast, passes_without_options
from graphrewrite.views.finding import find_function, find_tensors, format_found
from graphrewrite.views.summary import summarize
from graphrewrite.views.summary_text import format_summary

_SUMMARY_STYLES = {r"^\S.{12}": "bold cyan", r"(?<=^Unregistered  )(?!none$).*": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "--find",
        metavar="PATTERN",
        help="list the tensors with this in their address, or of this op; * and ? are wildcards",
    )
    view.add_argument("--function", metavar="NAME", help="print a function, one line for each node")
    view.add_argument("--nodes", action="store_true", help="print the whole model in that way")
    parser.add_argument(
        "--infer_shapes", action="store_true", help="with --find: ask TensorFlow for the shapes"
    )
    parser.add_argument("--all", action="store_true", help="cut no list short")
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    if args.infer_shapes and args.find is None:
        raise UsageError("--infer_shapes goes with --find. For all tensors, give --find='*'.")
    with collector_paused():
        if args.find is not None:
            _print_tensors(args)
        elif args.nodes or args.function is not None:
            _print_nodes(args)
        else:
            _print_summary(args)
    return Exit.OK


def _print_summary(args: argparse.Namespace) -> None:
    table = PassTable(args.plugin)
    with terminal.progress("Reading the model") as say:
        model = common.load_model(args.model, args)
        summary = summarize(model)
        say("Trying the passes")
        # Not those of installed packages, which may be slow to import.
        passes = passes_without_options([*table.built_in.values(), *table.plugged_in.values()])
        results = forecast(model, passes, reload=lambda: common.load_model(args.model, args))
    if args.json:
        named = {name: result.name.lower() for name, result in results.items()}
        common.print_json({**summary.to_dict(), "passes": named})
    else:
        forecasts = [(step, results[step.name]) for step in passes]
        text = format_summary(summary, forecasts, in_full=args.all, width=terminal.page_width())
        terminal.show(text, _SUMMARY_STYLES)


def _print_tensors(args: argparse.Namespace) -> None:
    with terminal.progress("Searching"):
        model = common.load_model(args.model, args)
        found = find_tensors(model, args.find, infer_shapes=args.infer_shapes)
    if args.json:
        common.print_json({"tensors": [tensor.to_dict() for tensor in found]})
    else:
        common.print_text(format_found(found, in_full=args.all, are_inferred=args.infer_shapes))


def _print_nodes(args: argparse.Namespace) -> None:
    if args.json:
        raise UsageError("--nodes and --function print for people, and have no --json.")
    with terminal.progress("Reading the model"):
        model = common.load_model(args.model, args)
        graphs = model.graphs if args.nodes else [find_function(model, args.function)]
        text = "\n\n".join(map(format_graph, graphs))
    common.print_text(text)
