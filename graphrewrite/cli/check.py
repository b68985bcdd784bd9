"""`graphrewrite check MODEL`"""

from __future__ import annotations

import argparse

from graphrewrite.cli import common
from graphrewrite.cli.common import Exit
from graphrewrite.views.problems import format_problems, problems_to_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    common.add_json_flag(parser)
    common.add_model_flags(parser)


def run(args: argparse.Namespace) -> Exit:
    problems = common.load_model(args.model, args).check()
    if args.json:
        common.print_json(problems_to_dict(problems))
    else:
        common.print_text(format_problems(problems))
    return Exit.DIFFERENT if any(p.severity == "error" for p in problems) else Exit.OK
