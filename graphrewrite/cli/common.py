"""The flags, output and exit codes that the commands share."""

from __future__ import annotations

import argparse
import enum
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import graphrewrite as gr
from graphrewrite import urls
from graphrewrite.display import Result, printable_lines
from graphrewrite.errors import Error

ResultT = TypeVar("ResultT")


class Exit(enum.IntEnum):
    OK = 0
    DIFFERENT = 1  # The models differ, or the check found errors.
    USAGE = 2
    BAD_MODEL = 3  # Or a pass failed.
    UNVERIFIED = 4
    BUG = 5


class Once(argparse.Action):
    """For a flag that takes a list. Given twice, it would silently lose the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest) != self.default:
            parser.error(f"{flag} is given twice. Give it once, with commas between its items.")
        setattr(args, self.dest, value)


def add_model_argument(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    parser.add_argument(
        "model", metavar=metavar, help="a SavedModel, MetaGraphDef or GraphDef, by path or URL"
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a model")
    group.add_argument(
        "--tags", action=Once, help="which MetaGraph of a SavedModel, such as serve,gpu"
    )
    for flag, help in (
        ("--inputs", "tensors that callers feed, such as a:0,b"),
        ("--outputs", "tensors that callers fetch"),
    ):
        group.add_argument(flag, action=Once, default="", metavar="NAMES", help=help)
    group.add_argument(
        "--op_library",
        dest="op_libraries",
        action="append",
        default=[],
        metavar="FILE",
        help="a shared library with custom ops; can be repeated",
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_unsafe_flag(parser: argparse._ActionsContainer) -> None:
    help = "run a model even if it touches files, Python or the network"
    parser.add_argument("--allow_unsafe", action="store_true", default=None, help=help)


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file with more passes; can be repeated",
    )


def load_model(path: str, args: argparse.Namespace) -> gr.Model:
    from graphrewrite.loaders.loading import open_models  # `--help` does without it.

    [model] = open_models([path], args.tags, args.inputs, args.outputs, args.op_libraries)
    return model


def call(command: Callable[..., ResultT], args: argparse.Namespace, /, **others: Any) -> ResultT:
    """Calls a function of `api` with the flags that are named like its parameters.

    A flag that is None was not given, and leaves the function's default.
    """
    flags = vars(args) | others
    names = inspect.signature(command).parameters
    return command(**{name: flags[name] for name in names if flags[name] is not None})


def print_result(result: Result | gr.Verification, args: argparse.Namespace) -> None:
    if args.json:
        print_json(result.to_dict())
    else:
        print_text(str(result))


def format_json(result: Any) -> str:
    return json.dumps(result, indent=2) + "\n"


def print_json(result: Any) -> None:
    write_result(format_json(result))


def print_text(text: str) -> None:
    """Prints a result. Whatever came from a model cannot steer the terminal."""
    write_result(f"{printable_lines(text)}\n")


def write_result(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot print the result: {error.strerror}.") from None


def print_message(text: str) -> None:
    """As `print_text`, for what is not a result."""
    print(printable_lines(urls.redacted(text)), file=sys.stderr)
