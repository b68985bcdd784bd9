"""Times every command on a small and a large model.

On the command line the whole process counts. In Python the function is called in a process that
has made the call before. `tune` and `reduce` stop at their limit of 20 seconds.
"""

import argparse
from pathlib import Path

from benchmarks import checkouts
from benchmarks.checkouts import Case
from graphrewrite.cli.main import COMMANDS


def cases_for(model: Path, folder: Path) -> dict[str, Case]:
    source, out = str(model), str(folder / "out")

    def case(command: str, /, *paths: str, **options: object) -> Case:
        flags = [f"--{name}={value}" for name, value in options.items()]
        return Case([command, *paths, *flags], f"gr.{command}(*{paths!r}, **{options!r})")

    graphs = [f"--in_graph={source}", f"--out_graph={out}"]
    return {
        "rewrite": Case(
            ["rewrite", source, out], f"m = gr.load({source!r}); gr.run(m); gr.save(m, {out!r})"
        ),
        "passes": Case(["passes"]),
        "verify": case("verify", source, source),
        "check": case("check", source),
        "reduce": case("reduce", source, out, command="test ! -e {}", seconds=20),
        "convert": case("convert", source, f"{out}.onnx"),
        "transform_graph": Case(["transform_graph", *graphs, "--transforms=remove_device"]),
        "bench": case("bench", source, rounds=1),
        "profile": case("profile", source),
        "tune": case("tune", source, out, seconds=20),
        "inspect": case("inspect", source),
        "diff": case("diff", source, source),
        "draw": case("draw", source, f"{out}.dot"),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkouts.add_arguments(parser, list(COMMANDS))


def run(args: argparse.Namespace) -> None:
    checkouts.compare(args, cases_for)
