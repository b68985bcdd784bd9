"""The entry point: picks the command, and turns failures into messages and exit codes."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import app, flags
from absl.flags import argparse_flags

from graphrewrite import __version__, input_files, urls
from graphrewrite.cli.common import Exit, print_json, print_message
from graphrewrite.cli.termination import Terminated, raise_on_termination
from graphrewrite.errors import Error, ModelWarning, PassBug, UsageError, suggestion
from graphrewrite.gc_pause import collector_paused
from graphrewrite.runtime import tf_import

# Each is a module here, with `add_arguments(parser)` and `run(args) -> Exit`.
COMMANDS = {
    "rewrite": "run passes on a model and write the result",
    "passes": "list the passes, or describe one",
    "verify": "run two models and compare their results",
    "check": "find what is broken in a model, or what would stop it on a target",
    "reduce": "shrink a failing model to the few nodes that still fail",
    "convert": "convert a model to ONNX, TFLite or OpenCV, and check the result",
    "transform_graph": "run a recipe of TensorFlow's old Graph Transform Tool",
    "bench": "measure load time, latency and memory",
    "profile": "show where the time of a call goes",
    "tune": "try pipelines, and write the result that runs fastest here",
    "inspect": "show what is in a model",
    "diff": "show how two models differ",
    "draw": "draw a graph",
}
# As a shell reports a process that the signal ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_FLAG_FILE = re.compile(r"^\s*--?flagfile[=\n]\s*(.*\S)", re.MULTILINE)


def main() -> NoReturn:
    raise_on_termination()
    tf_import.silence()
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
    flags.FLAGS.mark_as_parsed()  # The parser leaves absl's own flags out of our interface.
    try:
        app.run(run_command, flags_parser=lambda argv: parse_arguments(argv[1:]))
    except Terminated as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        _discard_unwritable_output()
        gc.freeze()  # Or Python frees the model object by object, only to exit.
    raise AssertionError("absl exits")


@collector_paused()  # It imports the command, which makes many objects and no garbage.
def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    try:
        given, argv = argv, _with_flag_files(argv)
        return argparse.Namespace(**vars(_parse(argv)), flag_files=_flag_files(given))
    except _BadArguments as error:
        print_message(f"{error.program}: {error}\nSee `{error.program} --help`.")
        if "--json" in argv:
            _print_json_error(error.to_dict())
        sys.exit(Exit.USAGE)


def _with_flag_files(argv: Sequence[str]) -> list[str]:
    try:
        return flags.FLAGS.read_flags_from_files(list(argv), force_gnu=True)
    except (flags.Error, UnicodeError) as error:
        cause = str(error).removeprefix("ERROR:: ")
        raise _BadArguments(f"cannot read the flag file: {cause}") from None


def _flag_files(argv: Sequence[str]) -> list[str]:
    """The files that absl has read, those that others name included. It does not list them."""
    files = _FLAG_FILE.findall("\n".join(argv))
    for name in files:  # Grows as files are read.
        if (path := Path(os.path.expanduser(name))).is_file():
            inner = _FLAG_FILE.findall(path.read_text(errors="replace"))
            files += [each for each in inner if each not in files]
    return list(map(os.path.expanduser, files))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="graphrewrite",
        description="Rewrites TensorFlow models without the code that made them.",
        epilog="`graphrewrite COMMAND --help` lists its flags, which can also come from "
        "--flagfile=FILE.",
    )
    parser.add_argument("--version", action="version", version=f"graphrewrite {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    chosen = next((word for word in argv if word in COMMANDS), None)
    if argv and argv[0] not in COMMANDS and not argv[0].startswith("-"):
        parser.error(f"there is no command '{argv[0]}'.{suggestion(argv[0], COMMANDS)}")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name == chosen:  # The others are not worth importing.
            module = importlib.import_module(f"graphrewrite.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands.choices.get(args.command, parser)
        flag = unknown[0].partition("=")[0]
        hint = suggestion(flag, command._option_string_actions, most=1)
        command.error(f"'{unknown[0]}' is not expected here.{hint}")
    if args.command is None:
        parser.exit(Exit.USAGE, parser.format_help())
    return args


def run_command(args: argparse.Namespace) -> int:
    try:
        with _printing_warnings(), input_files.command_scope(vars(args)):
            return int(args.run(args))
    except BrokenPipeError:  # Not a success, since the verdict may have been another.
        return _PIPE_CLOSED
    except Exception as error:
        status, details = _report_failure(error)
        if getattr(args, "json", False):
            _print_json_error(details)
        return status


def _report_failure(error: Exception) -> tuple[Exit, dict[str, Any]]:
    """Prints the message for people, and returns the exit code and the details for programs."""
    if isinstance(error, MemoryError):
        message = "There is not enough memory for this model."
        print_message(f"graphrewrite: {message}")
        return Exit.BAD_MODEL, {"kind": "memory", "message": message}
    if isinstance(error, Error) and not isinstance(error, PassBug):
        print_message(f"graphrewrite: {error}")
        return Exit.USAGE if isinstance(error, UsageError) else Exit.BAD_MODEL, error.to_dict()
    print_message(f"{traceback.format_exc()}\nThis is a bug in graphrewrite. Please report it.")
    if isinstance(error, PassBug):
        return Exit.BUG, error.to_dict()
    return Exit.BUG, {"kind": "bug", "message": urls.redacted(f"{type(error).__name__}: {error}")}


def _print_json_error(details: dict[str, Any]) -> None:
    with contextlib.suppress(Error, BrokenPipeError):  # Printing may be what failed.
        print_json({"error": details})


@contextlib.contextmanager
def _printing_warnings() -> Iterator[None]:
    """Prints each ModelWarning once, although a command may write the model several times."""
    seen, show_other = set(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
        if not issubclass(category, ModelWarning):
            show_other(message, category, *place, **options)
        elif str(message) not in seen:
            seen.add(str(message))
            print_message(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", ModelWarning)
        warnings.showwarning = show
        yield


def _discard_unwritable_output() -> None:
    """Python would try again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Parser(argparse_flags.ArgumentParser):  # type: ignore[misc]
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, add_help=False, inherited_absl_flags=None, **options)
        self.add_argument("-h", "--help", action="help", help="show this help and exit")

    def error(self, message: str) -> NoReturn:
        raise _BadArguments(message, self.prog)


class _BadArguments(UsageError):
    def __init__(self, message: str, program: str = "graphrewrite") -> None:
        super().__init__(message)
        self.program = program
