"""Writes StableHLO programs without JAX, and has XLA judge their translation."""

import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

import graphrewrite as gr
from tests.support.loaders import assert_same_values, run_graph

DTYPES = {
    "i1": np.bool_,
    "bf16": ml_dtypes.bfloat16,
    "complex<f32>": np.complex64,
    **{f"f{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    **{f"{u}i{n}": np.dtype(f"{u}int{n}").type for u in ("", "u") for n in (8, 16, 32, 64)},
}
TOLERANCES = {"f16": 2e-3, "bf16": 2e-2, "f64": 1e-12}


class Free(int):
    """A size that the program's types leave open."""


class Tensor(NamedTuple):
    name: str
    shape: tuple
    element: str

    @property
    def type(self):
        return tensor_type(self.shape, self.element)


def tensor_type(shape, element):
    return f"tensor<{''.join('?x' if isinstance(n, Free) else f'{n}x' for n in shape)}{element}>"


def array(numbers):
    return f"array<i64{': ' * bool(len(numbers))}{', '.join(map(str, numbers))}>"


def serialized(text, version="1.7.0"):
    return stablehlo.serialize_portable_artifact_str(text, version)


def call_module(text, arguments, results, **attrs):
    """`results` has a shape and a dtype for each."""
    attrs = {"version": 9, "platforms": ["CPU"]} | attrs
    module = text if isinstance(text, bytes) else serialized(text)
    shapes, dtypes = zip(*results, strict=True)
    return xla.call_module(arguments, module=module, Tout=dtypes, Sout=shapes, **attrs)


class Program:
    """The function `main`, op by op, with a value for each of its arguments."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.arguments, self.results, self.lines, self.functions = {}, [], [], []
        self._names = (f"%v{n}" for n in itertools.count())

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.random.integers(low, high + 1))

    def order(self, count):
        return self.random.permutation(count).tolist()

    def shape(self, rank, *, free=False):
        sizes = [self.integer(1, 4) for _ in range(rank)]
        return [Free(n) if free and self.pick(0, 1) else n for n in sizes]

    def values(self, shape, element):
        if element == "i1":
            return self.random.integers(0, 2, shape).astype(bool)
        if "f" not in element:
            return self.random.integers(0 if "u" in element else -4, 5, shape).astype(
                DTYPES[element]
            )
        return np.asarray(self.random.integers(-8, 9, shape) / 4).astype(DTYPES[element])

    def argument(self, values, element, shape=None):
        values = np.asarray(values).astype(DTYPES[element])
        x = Tensor(next(self._names), tuple(values.shape if shape is None else shape), element)
        self.arguments[x] = values
        return x

    def constant(self, values, element):
        values = np.asarray(values).astype(DTYPES[element])
        data = str(values.tolist()).lower() if element == "i1" else f'"0x{values.tobytes().hex()}"'
        value = f"value = dense<{data}> : {tensor_type(values.shape, element)}"
        return self.op("constant", [], values.shape, element, value)

    def tensor(self, shape, element="f32", values=None):
        """An argument, a constant, or a transpose or broadcast of one."""
        shape, values = list(shape), values or self.values
        is_free = any(isinstance(n, Free) for n in shape)
        kind = self.pick("argument", "transpose", *["constant", "broadcast"] * (not is_free))
        if kind == "constant" and math.prod(shape) and "complex" not in element:
            return self.constant(values(shape, element), element)
        if kind == "transpose" and len(shape) > 1:
            order = self.order(len(shape))
            inner = [shape[order.index(axis)] for axis in range(len(shape))]
            return self.transpose(self.argument(values(inner, element), element, inner), order)
        if kind == "broadcast" and shape:
            axes = self.order(len(shape))[: self.integer(0, len(shape))]
            inner = [self.pick(1, shape[axis], shape[axis]) for axis in axes]
            return self.broadcast(self.argument(values(inner, element), element), shape, axes)
        return self.argument(values(shape, element), element, shape)

    def ops(self, name, operands, types, attrs="", regions=()):
        """An op with a result for each pair of a shape and an element type."""
        results = [Tensor(next(self._names), tuple(shape), element) for shape, element in types]
        self.lines.append(
            f"{', '.join(x.name for x in results)}{' = ' * bool(results)}"
            f'"stablehlo.{name}"({", ".join(x.name for x in operands)}) '
            + (f"({', '.join(regions)}) " if regions else "")
            + f"{{{attrs}}} : ({', '.join(x.type for x in operands)}) -> "
            f"({', '.join(x.type for x in results)})"
        )
        return results

    def op(self, name, operands, shape=None, element=None, attrs="", regions=()):
        """An op with one result, by default of the type of its last operand."""
        shape = operands[-1].shape if shape is None else shape
        return self.ops(name, operands, [(shape, element or operands[-1].element)], attrs, regions)[
            0
        ]

    def region(self, types, build):
        outer, self.lines = self.lines, []
        arguments = [Tensor(next(self._names), tuple(shape), element) for shape, element in types]
        results = build(*arguments)
        self.ops("return", [results] if isinstance(results, Tensor) else results, [])
        lines, self.lines = self.lines, outer
        head = f"^bb0({', '.join(f'{x.name}: {x.type}' for x in arguments)}):" * bool(arguments)
        return "\n".join(["{", head, *lines, "}"])

    def scalar_function(self, elements, build):
        return self.region([((), element) for element in elements], build)

    def transpose(self, x, order):
        shape = [x.shape[axis] for axis in order]
        return self.op("transpose", [x], shape, attrs=f"permutation = {array(order)}")

    def broadcast(self, x, shape, axes=()):
        attrs = f"broadcast_dimensions = {array(axes)}"
        return self.op("broadcast_in_dim", [x], shape, attrs=attrs)

    def compare(self, direction, x, y, kind=None):
        attrs = f"comparison_direction = #stablehlo<comparison_direction {direction}>"
        attrs += f", compare_type = #stablehlo<comparison_type {kind}>" * bool(kind)
        return self.op("compare", [x, y], element="i1", attrs=attrs)

    def size(self, x, axis):
        return self.op("get_dimension_size", [x], (), "i32", f"dimension = {axis} : i64")

    def vector(self, sizes):
        """Of numbers and scalars."""
        scalars = [n if isinstance(n, Tensor) else self.constant(n, "i32") for n in sizes]
        parts = [self.op("reshape", [n], [1]) for n in scalars]
        return self.op("concatenate", parts, [len(parts)], attrs="dimension = 0 : i64")

    def returns(self, *results):
        self.results += results

    def text(self):
        arguments = ", ".join(f"{x.name}: {x.type}" for x in self.arguments)
        names, types = (", ".join(getattr(x, k) for x in self.results) for k in ("name", "type"))
        head = f"func.func @main({arguments}) -> ({types}) {{"
        main = [head, *self.lines, f"return {names} : {types}", "}"]
        module = "module attributes {jax.uses_shape_polymorphism = true} {"
        return "\n".join([module, *main, *self.functions, "}"])

    def graph(self, **attrs):
        """A GraphDef, its fetches and its feeds."""

        def spec(x):
            return [None if isinstance(n, Free) else n for n in x.shape], tf.as_dtype(
                DTYPES[x.element]
            )

        with tf.Graph().as_default() as graph:
            inputs = [tf.compat.v1.placeholder(*spec(x)[::-1]) for x in self.arguments]
            results = call_module(self.text(), inputs, list(map(spec, self.results)), **attrs)
        feeds = {x.name: v for x, v in zip(inputs, self.arguments.values(), strict=True)}
        return graph.as_graph_def(), [y.name for y in results], feeds

    def check(self, passes="open_xla_modules", **attrs):
        """Asserts that the translation has no XLA, and gives XLA's results. Returns it."""
        graph_def, fetches, feeds = self.graph(**attrs)
        model = opened(graph_def, fetches, passes)
        pairs = (run_graph(each, fetches, feeds) for each in (graph_def, model.to_proto()))
        for x, expected, actual in zip(self.results, *pairs, strict=True):
            line = next(
                (line for line in self.lines if x.name in line.split(" = ")[0].split(", ")), ""
            )
            tolerance = TOLERANCES.get(x.element, 2e-5)
            assert_same_values(expected, actual, rtol=tolerance, atol=tolerance, where=line)
        return model


def opened(graph_def, fetches, passes="open_xla_modules"):
    model = gr.from_proto(graph_def, outputs=fetches)
    report = gr.run(model, passes)
    left = [node.op for graph in model.graphs for node in graph if node.op.startswith("Xla")]
    assert not left, [skip.reason for entry in report.passes for skip in entry.skips]
    return model
