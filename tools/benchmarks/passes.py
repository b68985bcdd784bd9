"""Times every pass and preset on a small and a large model.

On the command line the whole `rewrite` process counts. In Python only `run` does, on a model that
was just loaded. A pass that does not suit a model fails, and its reason stands under the table.
"""

import argparse
from pathlib import Path

import graphrewrite as gr
from benchmarks import checkouts
from benchmarks.checkouts import Case
from benchmarks.pass_options import NAMES, pass_texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkouts.add_arguments(parser, NAMES)


def run(args: argparse.Namespace) -> None:
    def cases_for(model: Path, folder: Path) -> dict[str, Case]:
        return {
            name: Case(
                ["rewrite", str(model), str(folder / "out"), f"--passes={text}"],
                statement=f"gr.run(model, {text!r})",
                setup=f"model = gr.load({str(model)!r})",
            )
            for name, text in pass_texts(gr.load(model), args.scratch).items()
        }

    checkouts.compare(args, cases_for)
