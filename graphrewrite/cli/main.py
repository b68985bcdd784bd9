"""The entry point: picks the command, and turns failures into messages and exit codes."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from absl import app, flags
from absl.flags import argparse_flags

from graphrewrite import __version__
from graphrewrite.cli.common import Exit, print_message
from graphrewrite.errors import Error, PassBug, UsageError, suggestion
from graphrewrite.runtime import importing

# Each is a module here, with `add_arguments(parser)` and `run(args) -> Exit`.
COMMANDS = {
    "rewrite": "run passes on a model and write the result",
    "passes": "list the passes, or describe one",
    "verify": "run two models and compare their results",
    "check": "find what is broken in a model, or what would stop it on a target",
    "bench": "measure load time, latency and memory",
    "inspect": "show what is in a model",
    "diff": "show how two models differ",
    "draw": "draw a graph",
}
_INTERRUPTED = 130


def main() -> NoReturn:
    importing.silence()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app.run(run_command, flags_parser=lambda argv: parse_arguments(argv[1:]))
    raise AssertionError("absl exits")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="graphrewrite",
        description="Rewrites TensorFlow models without the code that made them.",
    )
    parser.add_argument("--version", action="version", version=f"graphrewrite {__version__}")
    try:
        argv = flags.FLAGS.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeError) as error:
        parser.error(f"cannot read the flag file: {error}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    chosen = next((word for word in argv if word in COMMANDS), None)
    if chosen is None and argv and not argv[0].startswith("-"):
        parser.error(f"there is no command '{argv[0]}'.{suggestion(argv[0], COMMANDS)}")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", inherited_absl_flags=None
        )
        if name == chosen:  # The others are not worth importing.
            module = importlib.import_module(f"graphrewrite.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands.choices[args.command]
        hint = suggestion(unknown[0].partition("=")[0], command._option_string_actions)
        command.error(f"'{unknown[0]}' is not expected here.{hint}")
    return args


def run_command(args: argparse.Namespace) -> int:
    try:
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.OK
    except MemoryError:
        print_message("graphrewrite: There is not enough memory for this model.")
        return Exit.BAD_MODEL
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, PassBug):
            print_message(f"graphrewrite: {error}")
            return Exit.USAGE if isinstance(error, UsageError) else Exit.BAD_MODEL
        print_message(f"{traceback.format_exc()}\nThis is a bug in graphrewrite. Please report it.")
        return Exit.BUG


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        print_message(f"{self.prog}: {message}\nSee `{self.prog} --help`.")
        sys.exit(Exit.USAGE)
