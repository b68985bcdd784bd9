"""Measures graphrewrite on large graphs, and prints Markdown tables.

peers    against the Graph Transform Tool and Grappler, in one process
growth   the time of every pass and view at two sizes, a factor of ten apart
memory   the peak memory of whole `graphrewrite rewrite` processes
"""

import argparse
import cProfile
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import large_graphs

import graphrewrite as gr
from graphrewrite.cli.main import parse_arguments, run_command
from graphrewrite.passes.registry import PassTable
from graphrewrite.runtime import schema, tf_import

# For the passes that cannot run without options.
NEED_OTHER_MODELS = {"add_signature", "append", "prepend"}
OPTIONS = {
    "add_top_k": "output='y', k=1",
    "bind_inputs": "values={'x': 1.0}",
    "convert_precision": "to='float16'",
    "decode_images": "input='x', size=2",
    "expose": "outputs={'seen': 'x'}",
    "extract": "inputs=['x'], outputs=['y']",
    "keep_signatures": "names=['serving_default']",
    "remap_devices": "mapping={'/device:CPU:0': '/device:CPU:2'}",
    "remove_attribute": "attribute='_class'",
    "remove_nodes": "ops=['Identity']",
    "rename_attribute": "old='_a', new='_b'",
    "rename_node": "old='y', new='output'",
    "rename_op": "old='AddV2', new='Add'",
    "rename_inputs": "mapping={'x': 'input'}",
    "rename_outputs": "mapping={'y': 'output'}",
    "rename_signatures": "mapping={'serving_default': 'other'}",
    "select_implementations": "device='CPU'",
    "set_device": "device='/device:CPU:0'",
    "set_input_shapes": "shapes={'x': [None]}",
}


def seconds(work):
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def calls(work):
    """The function calls that a profile counts, which no other load on the machine can blur."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def peers(args, folder):
    tf = tf_import.tensorflow()
    from tensorflow.python.grappler import tf_optimizer
    from tensorflow.python.util import _pywrap_transform_graph

    def ours(data, passes):
        message = schema.GraphDef.FromString(data)
        return gr.rewrite(message, passes, outputs=["y"]).SerializeToString()

    def remove_device(data):
        transform = _pywrap_transform_graph.TransformGraphWithStringInputs
        return transform(data, b"x", b"y", b"remove_device")

    def pruning(data):
        meta_graph = schema.MetaGraphDef()
        meta_graph.graph_def.ParseFromString(data)
        meta_graph.collection_def["train_op"].node_list.value.append("y")
        config = tf.compat.v1.ConfigProto()
        options = config.graph_options.rewrite_options
        options.optimizers.append("pruning")
        options.min_graph_nodes = -1
        options.meta_optimizer_iterations = options.ONE
        return tf_optimizer.OptimizeGraph(config, meta_graph).SerializeToString()

    header(
        "Graph", "`clear_devices`", "`remove_device`", "Ratio", "`prepare`", "`pruning`", "Ratio"
    )
    for shape in args.shapes:
        data = large_graphs.SHAPES[shape](args.nodes).SerializeToString()
        cells = []
        for passes, peer in (("clear_devices", remove_device), ("prepare", pruning)):
            works = (lambda d=data, p=passes: ours(d, p), lambda d=data, p=peer: p(d))
            rounds = [[seconds(work) for work in works] for _ in range(args.rounds)]
            mine, theirs = map(min, zip(*rounds, strict=True))
            cells += [f"{mine:.2f} s", f"{theirs:.2f} s", f"{mine / theirs:.2f}"]
        row(shape, *cells)


def growth(args, folder):
    tf_import.tensorflow()

    def command(*words):
        with open(os.devnull, "w") as sys.stdout:
            status = run_command(parse_arguments(list(map(str, words))))
        sys.stdout = sys.__stdout__
        assert status == 0, words

    output = [folder / "out", "--overwrite", "--outputs=y"]

    def rewrite(name):
        passes = f"--passes={name}({OPTIONS.get(name, '')})"
        suffix = ".meta" if "signatures" in name else ""
        return lambda file: command("rewrite", f"{file}{suffix}", *output, passes)

    works = {name: rewrite(name) for name in PassTable() if name not in NEED_OTHER_MODELS}
    works["check"] = lambda file: command("check", file)
    works["inspect"] = lambda file: command("inspect", file)
    works["diff"] = lambda file: command("diff", file, file)
    works["draw"] = lambda file: command("draw", file, folder / "out.dot")
    measure = calls if args.count_calls else seconds
    sizes = args.nodes // 10, args.nodes
    for shape in args.shapes:
        for size in sizes:
            message = large_graphs.SHAPES[shape](size)
            (folder / f"{shape}{size}").write_bytes(message.SerializeToString())
            model = gr.from_proto(message, outputs=["y"])
            gr.save(model, folder / f"{shape}{size}.meta", format="meta_graph")
    del message, model
    header("Load, work, write", *args.shapes)
    # Grappler's own time is quadratic on the wide graph, so it runs only when asked for.
    for name in args.only or [name for name in works if name != "grappler"]:
        cells = []
        for shape in args.shapes:
            small, large = (
                min(
                    measure(lambda w=works[name], f=folder / f"{shape}{size}": w(f))
                    for _ in range(n)
                )
                for size, n in zip(sizes, (max(2, args.rounds), args.rounds), strict=True)
            )
            cells.append(
                f"{large / small:.1f}x" + ("" if args.count_calls else f" ({large:.1f} s)")
            )
        row(f"`{name}`", *cells)


def memory(args, folder):
    def peak(source):
        """The peak resident bytes of one rewrite. A fork would start from this process's own."""
        script = (
            "import re, sys; from graphrewrite.cli.main import *\n"
            "assert run_command(parse_arguments(sys.argv[1:])) == 0\n"
            r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
        )
        with tempfile.TemporaryDirectory(dir=folder) as out:
            words = [sys.executable, "-c", script, "rewrite", source, Path(out, "model")]
            return int(subprocess.check_output(words).split()[-1]) * 1024

    header("`prepare` on", "Peak memory")
    file = folder / "graph.pb"
    for shape in args.shapes:
        file.write_bytes(large_graphs.SHAPES[shape](args.nodes * 10).SerializeToString())
        row(f"{args.nodes * 10:,} nodes, {shape}", f"{peak(file) / 2**30:.2f} GiB")
    for each in (16, 1024):
        file.write_bytes(large_graphs.frozen(1024, each).SerializeToString())
        row(
            f"1 GiB in constants of {each} MiB",
            f"{peak(file) / file.stat().st_size:.2f} times the file",
        )
    demo = shutil.copytree(Path(__file__).parent.parent / "testdata" / "demo", folder / "demo")
    for name, size in (("its own", None), ("a 2 GiB", 2**31)):
        if size:
            os.truncate(next((demo / "variables").glob("*.data-*")), size)
        row(f"the demo with {name} checkpoint", f"{peak(demo) / 2**20:.0f} MiB")


def main():
    parts = {"peers": peers, "growth": growth, "memory": memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest round counts")
    parser.add_argument("--shapes", nargs="+", default=list(large_graphs.SHAPES))
    parser.add_argument("--only", nargs="+", help="for growth: some passes or views")
    parser.add_argument("--count_calls", action="store_true", help="for growth: not the time")
    args = parser.parse_args()
    tf_import.silence()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](args, Path(folder))


if __name__ == "__main__":
    main()
