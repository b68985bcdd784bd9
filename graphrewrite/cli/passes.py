"""`graphrewrite passes [NAME]`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common, terminal
from graphrewrite.cli.common import Exit
from graphrewrite.errors import UsageError
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.syntax import find_step
from graphrewrite.views.reference import describe_step, format_index, format_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a pass or preset to describe")
    common.add_plugin_flag(parser)
    common.add_json_flag(parser)


def run(args: argparse.Namespace) -> Exit:
    table = PassTable(args.plugin)
    steps, failures = ([find_step(args.name, table)], []) if args.name else _all_steps(table)
    pages = [describe_step(step) for step in steps]
    if args.json:
        common.print_json({"passes": [page.to_dict() for page in pages]})
    elif args.name:
        common.print_text(format_page(pages[0], terminal.page_width()))
    else:
        terminal.show(format_index(pages))
    if failures:
        raise UsageError("\n".join(failures))
    return Exit.OK


def _all_steps(table: PassTable) -> tuple[list[type[Step]], list[str]]:
    """One broken package does not hide the other passes."""
    steps, failures = {**table.built_in, **table.plugged_in}, []
    for name in table.installed:
        try:
            steps[name] = table.load_installed(name)
        except UsageError as error:
            failures.append(str(error))
    return list(steps.values()), failures
