"""Measures `inspect` against `saved_model_cli`, and how the views grow with a model.

    python tools/benchmark_views.py speed SAVED_MODEL [--runs=5]
    python tools/benchmark_views.py growth [--nodes=100000]

`speed` is meant for the ResNet50 that tools/keras_models.py exports. Exits with 1 if `inspect` is
not 5 times as fast, or if 10 times the nodes take a view more than 15 times the CPU time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from graphrewrite.runtime import schema

MIN_SPEED_UP = 5
MAX_GROWTH = 15
GRAPHREWRITE = [sys.executable, "-m", "graphrewrite"]


def measure(command: list, env: dict[str, str] | None = None) -> tuple[float, float]:
    """The seconds on the clock, and of CPU time."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode not in (0, "diff" in command):
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def speed(model: Path, runs: int) -> bool:
    peer = Path(sys.executable).with_name("saved_model_cli")
    commands = {
        "saved_model_cli show --all": [peer, "show", "--all", "--dir", model],
        "graphrewrite inspect": [*GRAPHREWRITE, "inspect", model],
    }
    # In turns, so that both meet the same load. The first round warms the caches.
    theirs, ours = commands.values()
    with tempfile.TemporaryDirectory() as bytecode:
        # An installed package has its bytecode, as TensorFlow does here; a checkout may not.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        rounds = [(measure(theirs), measure(ours, env)) for _ in range(runs + 1)][1:]
    clock, cpu = ([statistics.median(r[i][k] for r in rounds) for i in (0, 1)] for k in (0, 1))
    for name, seconds, cpu_seconds in zip(commands, clock, cpu, strict=True):
        print(f"{name:28} {seconds:6.2f} s, {cpu_seconds:6.2f} s of CPU")
    print(f"{clock[0] / clock[1]:.1f} times as fast; {cpu[0] / cpu[1]:.1f} times by CPU time")
    return clock[0] / clock[1] >= MIN_SPEED_UP


def write_graph(path: Path, size: int, slope: float) -> None:
    """A chain in nested scopes, in which every tenth node calls a function of its own."""
    graph, floats = schema.GraphDef(), {"list": {"type": [1]}}
    last = graph.node.add(name="x", op="Placeholder", attr={"dtype": {"type": 1}})
    for index in range(size * 10 // 11):
        op, attr = "Neg", {"T": {"type": 1}}
        if index % 10 == 0:
            function = graph.library.function.add(ret={"y": "leak:activations:0"})
            function.signature.name = f"f_{index}"
            function.signature.input_arg.add(name="x", type=1)
            function.signature.output_arg.add(name="y", type=1)
            function.node_def.add(
                name="leak", op="LeakyRelu", input=["x"], attr={"alpha": {"f": slope}}
            )
            op, attr = (
                "PartitionedCall",
                {"Tin": floats, "Tout": floats, "f": {"func": {"name": f"f_{index}"}}},
            )
        name = f"block{index // 1000}/layer{index // 20}/n{index}"
        last = graph.node.add(name=name, op=op, input=[last.name], attr=attr)
    path.write_bytes(graph.SerializeToString())


def growth(nodes: int) -> bool:
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        a, b, svg, page = (Path(scratch, name) for name in ("a.pb", "b.pb", "a.svg", "a.html"))
        commands = {
            "inspect": ["inspect", a],
            "inspect --find": ["inspect", a, "--find=leak"],
            "diff": ["diff", a, b],
            "draw": ["draw", a, svg],
            "rewrite --report": [
                "rewrite",
                a,
                Path(scratch, "out.pb"),
                "--dry_run",
                f"--report={page}",
            ],
        }
        for size in (nodes // 10, nodes):
            write_graph(a, size, 0.1)
            write_graph(b, size, 0.2)
            for name, arguments in commands.items():
                times.setdefault(name, []).append(measure([*GRAPHREWRITE, *arguments])[1])
    print(f"{'CPU seconds':18}{nodes // 10:>10,}{nodes:>11,} nodes")
    for name, (small, large) in times.items():
        print(f"{name:18}{small:10.1f}{large:11.1f}  {large / small:.1f} times")
    return all(large / small <= MAX_GROWTH for small, large in times.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    against_peer = modes.add_parser("speed")
    against_peer.add_argument("model", type=Path)
    against_peer.add_argument("--runs", type=int, default=5)
    modes.add_parser("growth").add_argument("--nodes", type=int, default=100_000)
    args = parser.parse_args()
    sys.exit(not (speed(args.model, args.runs) if args.mode == "speed" else growth(args.nodes)))


if __name__ == "__main__":
    main()
