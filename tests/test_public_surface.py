"""Everything that users may rely on, against testdata/public_surface.txt.

A line may be added to that file. One that changes or goes breaks somebody's program.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import graphrewrite as gr
from graphrewrite import testing
from graphrewrite.cli import main
from graphrewrite.cli.common import Exit
from graphrewrite.display import Result
from graphrewrite.ir.core.library import Functions
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.metadata.signatures import Signature, SignatureTensor
from graphrewrite.ir.types.attrs import Attrs
from graphrewrite.pipeline import pipeline_pb2, report_pb2
from graphrewrite.pipeline.report import PassReport, Size, Skip
from graphrewrite.verification.results import Comparison, Outcome
from tests.support.verifying import worker  # noqa: F401

TESTDATA = Path(__file__).parents[1] / "testdata"
DEMO = TESTDATA / "demo"
# Not exported, but handed out by what is.
RESULTS = [Attrs, Comparison, Functions, Outcome, PassReport, Signature, SignatureTensor]
RESULTS += [Size, Skip]
# Users make these themselves. The other classes are only handed to them.
CONSTRUCTED = [gr.Builder, gr.FunctionRef, gr.Rules, gr.Shape, gr.Tensor, gr.UntilStable]
PROTOCOLS = ("__contains__", "__getitem__", "__iter__", "__len__")
# JSON objects whose keys come from the model.
KEYED_BY_MODEL = re.compile(
    r"\.(counts|devices|input_shapes|needed_ops|ops|passes|unregistered_ops)$"
)


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"]))


def members(cls):
    if issubclass(cls, enum.Enum):
        yield from (f".{name}" for name in cls.__members__)
    elif dataclasses.is_dataclass(cls):
        yield from (f".{f.name}" for f in dataclasses.fields(cls) if not f.name.startswith("_"))
    else:
        ours = [base for base in cls.__mro__ if base.__module__.startswith("graphrewrite.")]
        annotated = (name for base in ours for name in inspect.get_annotations(base))
        yield from (f".{name}" for name in annotated if not name.startswith("_"))
    if cls in CONSTRUCTED:
        yield parameters(cls)
    if "__match_args__" in vars(cls) and not dataclasses.is_dataclass(cls):
        yield f" matches {cls.__match_args__}"
    bases = (base for base in (Module, Result) if issubclass(cls, base))
    inherited = {name: member for base in bases for name, member in vars(base).items()}
    for name, member in sorted({**inherited, **vars(cls)}.items()):
        is_public = name in PROTOCOLS or not name.startswith("_")
        if isinstance(member, property | functools.cached_property) and is_public:
            yield f".{name}{' (settable)' if getattr(member, 'fset', None) else ''}"
        elif inspect.isroutine(member) and is_public:
            yield f".{name}{parameters(getattr(cls, name))}"


def python_lines():
    exported = [(m, name) for m in (gr, gr.formulas, testing) for name in sorted(m.__all__)]
    for module, name in exported:
        item = getattr(module, name)
        yield f"{module.__name__}.{name}{parameters(item) if inspect.isfunction(item) else ''}"
        yield from (name + member for member in (members(item) if inspect.isclass(item) else ()))
    for cls in RESULTS:
        yield from (cls.__name__ + member for member in members(cls))
    for name in sorted(gr.passes.__all__):
        step = getattr(gr.passes, name)
        yield f"pass {step.name} = {name}, {step.guarantee}"
        for option in inspect.signature(step).parameters.values():
            default = "" if option.default is option.empty else f" = {option.default!r}"
            yield f"pass {step.name}: {option.name}{default}"


def command_lines():
    yield from (f"exit {code.value} {code.name}" for code in Exit)
    for command in main.COMMANDS:
        parser = main.argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"graphrewrite.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            choices = f" of {', '.join(action.choices)}" if action.choices else ""
            name = " ".join(action.option_strings) or action.metavar
            yield f"command {command}: {name} = {action.default!r}{choices}"
    for file in (pipeline_pb2.DESCRIPTOR, report_pb2.DESCRIPTOR):
        for message in file.message_types_by_name.values():
            yield from (f"proto {field.full_name} = {field.number}" for field in message.fields)


def keys(path, value):
    if isinstance(value, list):
        return {key for item in value for key in keys(f"{path}[]", item)}
    if not isinstance(value, dict):
        return set()
    paths = {k: f"{path}.{'*' if KEYED_BY_MODEL.search(path) else k}" for k in value}
    return {*paths.values(), *(key for k in value for key in keys(paths[k], value[k]))}


def json_lines(cli, folder):
    graph = TESTDATA / "passes" / "fold_device_index" / "placed_and_not.pbtxt"
    (folder / "broken.pbtxt").write_text('node { name: "a" op: "Mystery" }')
    commands = [
        ["rewrite", DEMO, folder / "out", "--verify"],
        ["rewrite", graph, folder / "out.pb", "--output_format=graph_def"],
        ["passes"],
        ["verify", DEMO, folder / "out"],
        ["check", folder / "broken.pbtxt"],
        ["check", folder / "broken.pbtxt", "--target=cpu"],
        ["bench", graph, graph, "--rounds=1"],
        ["inspect", DEMO],
        ["inspect", DEMO, "--find=dense"],
        ["diff", DEMO, folder / "out"],
    ]
    found = set()
    for words in commands:
        found |= keys(f"json {words[0]} ", json.loads(cli(*words, "--json")[1]))
    return sorted(found)


def test_the_public_surface(cli, golden, tmp_path):
    lines = [*python_lines(), *command_lines(), *json_lines(cli, tmp_path)]
    golden(TESTDATA / "public_surface.txt", "\n".join(lines) + "\n")
