"""The tables, flags and rewrites that the suites share."""

import argparse
from collections.abc import Collection
from pathlib import Path

from stopwatch import Time, run_python

import graphrewrite as gr


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def format_time(time: Time) -> str:
    scale, unit = (1, "s") if time.wall >= 0.1 else (1000, "ms")
    return f"{time.wall * scale:.2f} {unit} (CPU {time.cpu * scale:.2f})"


def format_ratio(ratio: Time, target: float | None = None) -> str:
    miss = f", misses {target:g}" if target and ratio.wall < target else ""
    return f"{ratio.wall:.2f}x (CPU {ratio.cpu:.2f}x{miss})"


def names_among(choices: Collection[str]):
    """The type of a flag that lists some of `choices`, with commas between them."""

    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name and name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is none of {', '.join(choices)}")
        return [*filter(None, text.split(","))]

    return names


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def rewrite(source: Path, passes: str, target: Path) -> Path:
    model = gr.load(source)
    gr.run(model, passes)
    gr.save(model, target)
    return target


def peak_memory(*words: object) -> int:
    """The most bytes that a command has resident. `ru_maxrss` would start from this process's."""
    script = (
        "import re, sys; from graphrewrite.cli.main import *\n"
        "if status := run_command(parse_arguments(sys.argv[1:])): sys.exit(status)\n"
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    return int(run_python("-c", script, *words).split()[-1]) * 1024


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
