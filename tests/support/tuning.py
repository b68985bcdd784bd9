"""Faulty passes for the tuner, in a module that its worker process can import."""

import os
import signal
from dataclasses import dataclass

import graphrewrite as gr
from graphrewrite.runtime.worker import timing


@dataclass(frozen=True)
class DropNegation(gr.GraphPass):
    def run(self, graph, ctx):
        for node in graph.find("Neg"):
            graph.replace(node, [node.inputs[0]])


@dataclass(frozen=True)
class AddWork(gr.GraphPass):
    def run(self, graph, ctx):
        for node in graph.find("Neg"):
            b, [x] = gr.Builder(node), node.inputs
            wide = b.Fill([2**24], b.Max(x, [0, 1]))
            node.set_input(0, b.Minimum(x, b.Max(wide, [0])))


@dataclass(frozen=True)
class Raise(gr.ModelPass):
    def run(self, model, ctx):
        raise ValueError("on purpose")


@dataclass(frozen=True)
class Crash(gr.ModelPass):
    def run(self, model, ctx):
        os.kill(os.getpid(), signal.SIGSEGV)


def settings(host):
    threads = (os.environ.get(f"TF_NUM_{kind}OP_THREADS") for kind in ("INTRA", "INTER"))
    return timing.uses_onednn(host), *threads
