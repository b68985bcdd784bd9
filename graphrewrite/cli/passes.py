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
    table = PassTable(args.plugins)
    steps, failures = ([find_step(args.name, table)], []) if args.name else _all_steps(table)
    pages = [describe_step(step) for step in steps]
    error = UsageError("\n".join(failures)) if failures else None
    if args.json:
        listed = {"passes": [page.to_dict() for page in pages]}
        common.print_json(listed | ({"error": error.to_dict()} if error else {}))
    elif args.name:
        common.print_text(format_page(pages[0], terminal.page_width()))
    else:
        terminal.show(format_index(pages))
    if error:  # Raised, it would put a second JSON document after the list.
        common.print_message(f"graphrewrite: {error}")
    return Exit.USAGE if error else Exit.OK


def _all_steps(table: PassTable) -> tuple[list[type[Step]], list[str]]:
    """One broken package does not hide the other passes."""
    steps, failures = {**table.built_in, **table.plugged_in}, []
    for name in table.installed:
        try:
            steps[name] = table.load_installed(name)
        except UsageError as error:
            failures.append(str(error))
    return list(steps.values()), failures
