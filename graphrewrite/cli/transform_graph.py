"""`graphrewrite transform_graph --in_graph=F --out_graph=F --transforms=TEXT`"""

from __future__ import annotations

import argparse
import shlex

from graphrewrite import urls
from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.errors import ModelError, PassBug, PassError
from graphrewrite.ir.model import Model
from graphrewrite.passes.graph_transforms.recipes import Transform, parse_transforms
from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.writers.saving import check_destination, write_model

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--in_graph", required=True, metavar="FILE", help="the graph to read")
    parser.add_argument(
        "--out_graph", required=True, metavar="FILE", help="the file to write or replace"
    )
    parser.add_argument(
        "--transforms",
        required=True,
        metavar="TEXT",
        help="such as 'strip_unused_nodes fold_constants'",
    )
    parser.add_argument(
        "--output_as_text",
        nargs="?",
        const="true",
        default="false",
        type=str.lower,
        choices=_BOOLEANS,
        help="write a text protobuf, whatever the file's name",
    )
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    plan = [(each, resolve_pipeline(each.pipeline)) for each in parse_transforms(args.transforms)]
    with terminal.progress("Reading the graph") as say:
        model = common.load_model(args.in_graph, args)
        check_destination(model, args.out_graph, format=None, overwrite=True)
        reports = []
        for transform, steps in plan:
            say(f"Running {transform.name}")
            model, report = _apply(model, transform, steps)
            reports.append(report)
        as_text = _BOOLEANS[args.output_as_text]
        write_model(model, args.out_graph, model.kind, overwrite=True, as_text=as_text)
    report = Report(
        pipeline=",".join(each.pipeline for each in reports if each.pipeline),
        before=reports[0].before,
        after=reports[-1].after,
        passes=tuple(entry for each in reports for entry in each.passes),
    )
    if args.json:
        common.print_json(report.to_dict())
    else:
        terminal.show(str(report))
        common.print_text(
            f"The same with `graphrewrite rewrite`: --passes={_quoted(report.pipeline)}"
        )
        common.print_text(f"Wrote {urls.redacted(args.out_graph)}")
    return Exit.OK


def _apply(model: Model, transform: Transform, steps: list[Step]) -> tuple[Model, Report]:
    for name in transform.unused_parameters:
        common.print_message(f"warning: {transform.name} has no parameter '{name}'. It is ignored.")
    edited = model.copy() if transform.ignores_errors else model
    try:
        return edited, run_pipeline(edited, steps)
    except (ModelError, PassError) as error:
        if not transform.ignores_errors or isinstance(error, PassBug):
            raise
        common.print_message(f"warning: {transform.name} is left out. {error}")
        return model, run_pipeline(model, [])


def _quoted(text: str) -> str:
    """For a shell. Double quotes read better, since options hold single ones."""
    return f'"{text}"' if set(text).isdisjoint('"$`\\!') else shlex.quote(text)
