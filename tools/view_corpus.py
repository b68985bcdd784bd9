"""Runs `inspect`, `draw`, `diff` and a reported `rewrite` on every model of the corpus.

    GRAPHREWRITE_CORPUS=... python tools/view_corpus.py [--keep=FOLDER]

Exits with 1 if a command fails or imports TensorFlow, if `diff` disagrees with the report about
whether `prepare` changed the model, or if a pass does not do what `inspect` said it would.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import graphrewrite as gr
from graphrewrite.cli.main import parse_arguments, run_command
from graphrewrite.runtime import tf_import


def command(*argv: object, allowed: tuple[int, ...] = (0,)) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = run_command(parse_arguments([str(word) for word in argv]))
    if status not in allowed:
        raise AssertionError(f"{argv[0]} exited with {status}")
    return out.getvalue()


def view(path: Path, folder: Path) -> dict[str, str]:
    """Returns the forecasts."""
    (folder / "summary.txt").write_text(command("inspect", path), encoding="utf-8")
    forecasts = json.loads(command("inspect", path, "--json"))["passes"]
    command("inspect", path, "--find=*")
    command("draw", path, folder / "outputs.svg")
    command("draw", path, folder / "all.svg", "--all")
    command("diff", path, path)
    page, prepared = folder / "report.html", folder / "prepared"
    report = json.loads(command("rewrite", path, prepared, f"--report={page}", "--json"))
    difference = json.loads(command("diff", path, prepared, "--json", allowed=(0, 1)))
    if difference["same"] == report["changed"]:
        raise AssertionError("diff and the report disagree")
    return forecasts


def check_forecasts(path: Path, forecasts: dict[str, str]) -> None:
    model = gr.load(path)
    for name, forecast in forecasts.items():
        if forecast in ("change", "no_change"):
            changed = gr.run(model, name).changed
            if changed != (forecast == "change"):
                raise AssertionError(f"the forecast for {name} was {forecast}")
            model = gr.load(path) if changed else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="a new folder for what the commands write")
    args = parser.parse_args()
    tf_import.silence()
    corpus = Path(os.environ["GRAPHREWRITE_CORPUS"])
    entries = json.loads((corpus / "manifest.json").read_text())
    paths = {entry["name"]: corpus / "models" / entry["path"] for entry in entries}
    forecasts, failures = {}, []

    @contextlib.contextmanager
    def noting_failure(name: str):
        try:
            yield
        except (AssertionError, gr.Error) as error:
            failures.append(f"{name}: {error}")

    with tempfile.TemporaryDirectory() as scratch:
        for name, path in paths.items():
            folder = (args.keep or Path(scratch)) / name
            folder.mkdir(parents=True)
            with noting_failure(name):
                forecasts[name] = view(path, folder)
    if "tensorflow" in sys.modules:
        failures.append("TensorFlow was imported. With a cold cache that is expected; run again.")
    for name, found in forecasts.items():
        with noting_failure(name):
            check_forecasts(paths[name], found)
    print(f"{len(forecasts)} of {len(paths)} models were viewed.", *failures, sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
