"""The pass that translates StableHLO programs into TensorFlow ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    Declined,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Shape,
    Value,
    ancestors,
)
from graphrewrite.analysis.kernels import missing_kernel
from graphrewrite.passes.stablehlo._self_assignments import remove_self_assignments
from graphrewrite.passes.stablehlo._table import ELEMENTWISE, TRANSLATIONS
from graphrewrite.passes.stablehlo._translator import Module, Translator
from graphrewrite.passes.stablehlo._views import View, dtype_of
from graphrewrite.passes.stablehlo._xla_ops import XLA_OPS, translate_xla_op
from graphrewrite.runtime.stablehlo.program import Program, Type
from graphrewrite.runtime.stablehlo.reader import has_jaxlib, read_program
from graphrewrite.transforms.cpu_limits import exceeded_limit


@dataclass(frozen=True, kw_only=True)
class OpenXlaModules(ModelPass):
    """Translates the programs that JAX exports into ordinary TensorFlow ops.

    Each XlaCallModule becomes a graph that runs without XLA, on any platform, and that every other
    pass can work on. Free dimensions stay free. The XlaDotV2, XlaConvV2, XlaGather and other XLA
    ops of older exports are translated too. Follow it with `serve`, which turns the result into
    layers.

    Indices are clamped, integers divided, casts saturated and ties sorted as by XLA. Rounding may
    differ. JAX's checks of the input shapes become assertions, but for the one against a size of 0.
    Assignments that only write a variable's own value back are removed. A module with an op that
    has no exact translation, such as a foreign custom call, stays closed, and the report names it.

    Reading a module needs jaxlib: `pip install 'graphrewrite[jax]'`.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, model: Model, ctx: Context) -> None:
        read = functools.cache(read_program)  # Signatures often hold the same program.
        for graph in list(model.graphs):
            if not any(graph.find("XlaCallModule", *XLA_OPS)):
                continue
            has_opened = False
            for node in graph.sorted():
                if node.op == "XlaCallModule":
                    with ctx.attempt(node):
                        _open_module(node, read, ctx)
                        ctx.count("modules")
                        has_opened = True
                elif node.op in XLA_OPS and not _is_needed_hint(node, ctx):
                    with ctx.attempt(node):
                        ctx.require(node.is_well_formed, "it is malformed")
                        t = _translator(node, Program())
                        _replace(node, t, functools.partial(translate_xla_op, t, node, ctx), ctx)
                        ctx.count("XLA ops")
            if has_opened:
                remove_self_assignments(graph, ctx)
            if any(graph.find("XlaCallModule")):
                ctx.warn(
                    "An XlaCallModule stays closed, and needs XLA to run."
                    if has_jaxlib()
                    else "Opening an XlaCallModule needs jaxlib: pip install 'graphrewrite[jax]'"
                )


def _is_needed_hint(node: Node, ctx: Context) -> bool:
    return node.op in ("XlaSharding", "XlaOptimizationBarrier") and ctx.is_compiled(node)


def _translator(node: Node, program: Program) -> Translator:
    checks_shapes = "shape_assertions" not in node.attrs.get("disabled_checks", ())
    t = Translator(Module(program, TRANSLATIONS, ELEMENTWISE, checks_shapes), Builder(node))
    t.prefix = t.module.scope = node.name.rpartition("/")[2] + "/"
    return t


def _open_module(node: Node, read: Callable[[bytes], Program], ctx: Context) -> None:
    ctx.require(has_jaxlib(), "jaxlib is not installed; run `pip install 'graphrewrite[jax]'`")
    ctx.require(node.is_well_formed, "it is malformed")
    ctx.require(not node.attrs["dim_args_spec"], "it takes its free dimensions as arguments")
    program = read(node.attrs["module"].encode(errors="surrogateescape"))
    main = ctx.require(program.functions.get("main"), "it has no function named main")
    t, arguments, platforms = _translator(node, program), [], node.attrs["platforms"]
    if len(platforms) > 1 and main.types:
        index = platforms.index("CPU") if "CPU" in platforms else 0
        arguments.append(View.of_array(index, dtype_of(main.types[0])))
    types = main.types[len(arguments) :]
    ctx.require(not any("token" in each.element for each in types), "it has ordered effects")
    ctx.require(len(types) == len(node.inputs), "it takes other arguments than the node passes")

    def results() -> list[View]:
        given = (_argument(t, *pair, ctx) for pair in zip(node.inputs, types, strict=True))
        return t.run(main, [*arguments, *given])

    _replace(node, t, results, ctx)


def _argument(t: Translator, value: Value, declared: Type, ctx: Context) -> View:
    """XLA refuses another shape than the program declares, and so does the translation."""
    dims = ctx.require(declared.dims, "the rank of an argument is not fixed")
    ctx.require(value.dtype is dtype_of(declared), "it takes other types than the node passes")
    known = ctx.shape(value, trust_batch_size=True).dims
    is_sure = known is not None and len(known) == len(dims)
    if not (
        is_sure and all(size in (None, ours) for size, ours in zip(dims, known or (), strict=True))
    ):
        value = t.emit("EnsureShape", value, shape=Shape(dims))
    return View.of(value, dims)


def _replace(
    node: Node, t: Translator, translate: Callable[[], Sequence[View]], ctx: Context
) -> None:
    graph, functions = node.graph, ctx.model.functions
    old_nodes, old_functions = set(graph.nodes), set(functions)
    results = list(map(t.value, translate()))
    is_alike = [v.dtype for v in results] == [v.dtype for v in node.outputs]
    ctx.require(is_alike, "it returns other types than the node declares")
    new: list[Node] = _without_unneeded(
        graph, old_nodes, [*(v.node for v in results), *t.module.assertions]
    )
    for function in reversed([f for name, f in functions.items() if name not in old_functions]):
        function.remove_unused(function.nodes)
        new += function.nodes
    for each in new:
        if lack := missing_kernel(each, "CPU"):
            raise Declined(f"its translation would not run: {lack}")
        if limit := exceeded_limit(each, ctx.shape):
            raise Declined(f"its translation would not run: a {each.op} has {limit.description}")
    node.forward(*results)
    node.add_control_inputs(t.module.assertions)


def _without_unneeded(graph: Graph, old: set[Node], roots: Sequence[Node]) -> list[Node]:
    """Removes the new nodes that no root needs, and returns the others."""
    needed = ancestors(roots, lambda node: () if node in old else node.producers)
    graph.remove(*(node for node in graph if node not in old and node not in needed))
    return [node for node in graph if node not in old]
