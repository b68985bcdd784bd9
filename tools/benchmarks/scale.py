"""Measures graphrewrite on large graphs. Times are CPU seconds.

peers    against the Graph Transform Tool and Grappler, in one process
growth   the time of every pass and view at two sizes, a factor of ten apart
memory   the peak memory of whole `graphrewrite rewrite` processes
"""

import argparse
import contextlib
import cProfile
import functools
import io
import os
import shutil
import tempfile
from pathlib import Path

import stopwatch

import graphrewrite as gr
from benchmarks import large_graphs
from benchmarks.common import names_among, peak_memory, positive, print_header, print_row
from benchmarks.pass_options import NAMES, pass_texts
from graphrewrite.cli.main import parse_arguments, run_command
from graphrewrite.runtime import schema, tf_import

VIEWS = ("check", "inspect", "diff", "draw")
NEED_SIGNATURES = ("append", "keep_signatures", "prepend", "rename_signatures")


def calls(work):
    """The function calls that a profile counts, which no other load on the machine can blur."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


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

    print_header(
        "Graph", "`clear_devices`", "`remove_device`", "Ratio", "`prepare`", "`pruning`", "Ratio"
    )
    for shape in args.shapes:
        data = large_graphs.SHAPES[shape](args.nodes).SerializeToString()
        cells = []
        for passes, peer in (("clear_devices", remove_device), ("prepare", pruning)):
            works = (lambda d=data, p=passes: ours(d, p), lambda d=data, p=peer: p(d))
            mine, theirs = (stopwatch.median(t).cpu for t in stopwatch.race(works, args.turns))
            cells += [f"{mine:.2f} s", f"{theirs:.2f} s", f"{mine / theirs:.2f}"]
        print_row(shape, *cells)


def growth(args, folder):
    tf_import.tensorflow()

    def command(*words):
        with contextlib.redirect_stdout(io.StringIO()):
            if status := run_command(parse_arguments(list(map(str, words)))):
                raise stopwatch.Failure(status)

    def words(name, file):
        views = {"check": [], "inspect": [], "diff": [file], "draw": [folder / "out.dot"]}
        if name in views:
            return [name, file, *views[name]]
        source = f"{file}.meta" if name in NEED_SIGNATURES else file
        flags = ["--overwrite", "--outputs=y", f"--passes={texts[name]}"]
        return ["rewrite", source, folder / "out", *flags]

    def cell(name, shape):
        works = [functools.partial(command, *words(name, folder / f"{shape}{n}")) for n in sizes]
        if args.count_calls:
            works[0]()  # Imports would count too.
            small, large = map(calls, works)
            return f"{large / small:.1f}x"
        small, large = stopwatch.race(works, args.turns)
        return f"{stopwatch.ratio(large, small).cpu:.1f}x ({stopwatch.median(large).cpu:.1f} s)"

    sizes = args.nodes // 10, args.nodes
    for shape in args.shapes:
        for size in sizes:
            message = large_graphs.SHAPES[shape](size)
            (folder / f"{shape}{size}").write_bytes(message.SerializeToString())
            model = gr.from_proto(message, outputs=["y"])
            gr.save(model, folder / f"{shape}{size}.meta", format="meta_graph")
    texts = pass_texts(model, folder)
    del message, model
    print_header("Load, work, write", *args.shapes)
    # Grappler's own time is quadratic on the wide graph, so it runs only when asked for.
    for name in args.only or [name for name in (*NAMES, *VIEWS) if name != "grappler"]:
        try:
            print_row(f"`{name}`", *(cell(name, shape) for shape in args.shapes))
        except stopwatch.Failure:
            print_row(f"`{name}`", *["fails"] * len(args.shapes))


def memory(args, folder):
    def peak(source):
        with tempfile.TemporaryDirectory(dir=folder) as out:
            return peak_memory("rewrite", source, Path(out, "model"))

    print_header("`prepare` on", "Peak memory")
    file = folder / "graph.pb"
    for shape in args.shapes:
        file.write_bytes(large_graphs.SHAPES[shape](args.nodes * 10).SerializeToString())
        print_row(f"{args.nodes * 10:,} nodes, {shape}", f"{peak(file) / 2**30:.2f} GiB")
    for each in (16, 1024):
        file.write_bytes(large_graphs.frozen(1024, each).SerializeToString())
        print_row(
            f"1 GiB in constants of {each} MiB",
            f"{peak(file) / file.stat().st_size:.2f} times the file",
        )
    demo = shutil.copytree(stopwatch.CHECKOUT / "testdata" / "demo", folder / "demo")
    for name, size in (("its own", None), ("a 2 GiB", 2**31)):
        if size:
            os.truncate(next((demo / "variables").glob("*.data-*")), size)
        print_row(f"the demo with {name} checkpoint", f"{peak(demo) / 2**20:.0f} MiB")


PARTS = {"peers": peers, "growth": growth, "memory": memory}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("part", choices=PARTS)
    add("--nodes", type=positive, default=100_000)
    add("--turns", type=positive, default=3)
    add("--shapes", type=names_among(large_graphs.SHAPES), default=list(large_graphs.SHAPES))
    add("--only", type=names_among([*NAMES, *VIEWS]), help="for growth: some passes or views")
    add("--count_calls", action="store_true", help="for growth: not the time")


def run(args: argparse.Namespace) -> None:
    tf_import.silence()
    PARTS[args.part](args, args.scratch)
