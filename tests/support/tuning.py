"""Faulty passes for the tuner, in a module that its worker process can import."""

import os
import signal
from dataclasses import dataclass

import graphrewrite as gr


@dataclass(frozen=True)
class DropNegation(gr.GraphPass):
    def run(self, graph, ctx):
        for node in graph.find("Neg"):
            graph.replace(node, [node.inputs[0]])


@dataclass(frozen=True)
class Raise(gr.ModelPass):
    def run(self, model, ctx):
        raise ValueError("on purpose")


@dataclass(frozen=True)
class Crash(gr.ModelPass):
    def run(self, model, ctx):
        os.kill(os.getpid(), signal.SIGSEGV)
