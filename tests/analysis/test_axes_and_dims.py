"""`ctx.axes` and `ctx.dims` against TensorFlow's kernels, on seeded random graphs."""

import math
import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute

import graphrewrite as gr
from graphrewrite.ir.core.dims import symbols_of
from tests.support.graphs import graph_def, placeholder
from tests.support.loaders import graph_session

raw, nn = tf.raw_ops, tf.nn


class Draw(random.Random):
    def axis(self, x, extra=0):
        return self.randrange(-x.shape.rank - extra, x.shape.rank + extra)

    def axes(self, x):
        return self.sample(range(x.shape.rank), self.randint(1, x.shape.rank))

    def floats(self, *shape):
        return tf.constant(np.random.default_rng(self.randrange(99)).normal(size=shape), "float32")

    def broadcastable(self, x):
        dims = x.shape[self.randint(0, x.shape.rank) :]
        return self.floats(*(self.choice([1, size or 1]) for size in dims))

    def index(self, x):
        entries = [slice(None), slice(None), slice(0, 99), slice(1, None), slice(None, None, -1), 0]
        index = [self.choice(entries) for _ in range(self.randint(1, x.shape.rank))]
        index.insert(self.randint(0, len(index)), self.choice([None, ...]))
        return tuple(index)

    def regrouped(self, x):
        sizes = [size or tf.shape(x)[axis] for axis, size in enumerate(x.shape)]
        at = self.randrange(len(sizes))
        sizes[at : at + 2] = self.choice(
            [[math.prod(sizes[at : at + 2])], sizes[at : at + 2][::-1], [1, *sizes[at : at + 2]]]
        )
        if self.random() < 0.5:
            sizes[self.randrange(len(sizes))] = -1
        return sizes

    def ids(self, *shape):
        return np.random.default_rng(self.randrange(99)).integers(0, 1, shape, endpoint=True)


def convolve(d, x, groups=1):
    size = d.choice([1, 2])
    weights = d.floats(size, 1, x.shape[-1] // groups, 4)
    return nn.conv2d(x, weights, d.choice([1, 2]), d.choice(["SAME", "VALID"]))


def batch_norm(d, x):
    vectors = [tf.abs(d.floats(x.shape[-1])) for _ in range(4)]
    return tf.compat.v1.nn.fused_batch_norm(x, *vectors, is_training=d.random() < 0.5)[0]


STEPS = [
    lambda d, x: tf.tanh(x) * d.broadcastable(x),
    lambda d, x: x + tf.reduce_max(x, d.axes(x), keepdims=True),
    lambda d, x: tf.where(x > 0, x, d.broadcastable(x)),
    lambda d, x: raw.Select(
        condition=tf.reduce_sum(x, list(range(1, x.shape.rank))) > 0, x=x, y=-x
    ),
    lambda d, x: nn.bias_add(x, d.floats(x.shape[-1])),
    lambda d, x: tf.reduce_sum(x, d.axes(x)[:1]),
    lambda d, x: tf.cast(tf.argmax(x, d.axis(x)), tf.float32),
    lambda d, x: nn.softmax(x),
    lambda d, x: nn.top_k(x, 1).values,
    lambda d, x: tf.cumsum(x, d.axis(x)),
    lambda d, x: tf.linalg.band_part(x, -1, 0),
    lambda d, x: tf.reverse(x, d.axes(x)),
    lambda d, x: tf.transpose(x, d.sample(range(x.shape.rank), x.shape.rank)),
    lambda d, x: tf.reshape(x, d.regrouped(x)),
    lambda d, x: tf.reshape(x, d.regrouped(x)),
    lambda d, x: tf.squeeze(tf.expand_dims(x, axis := d.axis(x, 1)), axis),
    lambda d, x: x[d.index(x)],
    lambda d, x: tf.slice(
        x, [0] * x.shape.rank, [d.choice([-1, 1, n]) for n in tf.unstack(tf.shape(x))]
    ),
    lambda d, x: tf.split(tf.concat([x, -x], axis := d.axis(x)), 2, axis)[1],
    lambda d, x: tf.split(x, [1, -1], d.axis(x))[1],
    lambda d, x: tf.unstack(tf.stack([x, -x], d.axis(x, 1)), axis=d.axis(x, 1))[0],
    lambda d, x: tf.pad(x, d.ids(x.shape.rank, 2)),
    lambda d, x: tf.tile(x, d.ids(x.shape.rank) + 1),
    lambda d, x: tf.broadcast_to(tf.reduce_sum(x, d.axis(x), keepdims=True), tf.shape(x)),
    lambda d, x: tf.fill(tf.gather(tf.shape(x), d.axes(x)), 2.0),
    lambda d, x: tf.cast(tf.range(tf.reduce_prod(tf.shape(x)[:2])), tf.float32),
    lambda d, x: tf.fill(tf.shape(x) + d.ids(x.shape.rank), 1.0),
    lambda d, x: tf.gather(x, d.ids(2, 3), axis=d.axis(x)),
    lambda d, x: tf.gather(x, tf.argsort(x[..., :2]), batch_dims=x.shape.rank - 1),
    lambda d, x: tf.gather(d.floats(2, 3), tf.cast(x > 0, tf.int32)),
    lambda d, x: tf.gather_nd(x, d.ids(3, 1)),
    lambda d, x: tf.one_hot(tf.cast(x > 0, tf.int32), 2, axis=d.randint(-1, x.shape.rank)),
    lambda d, x: tf.matmul(x, d.floats(2, x.shape[-1]), transpose_b=True),
    lambda d, x: tf.matmul(x, tf.tanh(x)[:1], **{d.choice(["adjoint_a", "adjoint_b"]): True}),
    lambda d, x: tf.einsum("...a,ab->b...", x, d.floats(x.shape[-1], 2)),
    lambda d, x: tf.einsum("...ab,...cb->...ca", x, x[:1]),
    convolve,
    lambda d, x: convolve(d, tf.concat([x, -x], -1), groups=2),
    lambda d, x: nn.depthwise_conv2d(
        x, d.floats(2, 1, x.shape[-1], d.randint(1, 2)), [1] * 4, "SAME"
    ),
    lambda d, x: nn.conv2d_transpose(
        x, d.floats(2, 2, x.shape[-1], x.shape[-1]), tf.shape(x), 1, "SAME"
    ),
    lambda d, x: nn.max_pool2d(x, d.ids(2) + 1, d.ids(2) + 1, "SAME"),
    lambda d, x: tf.image.resize(x, [3, 2]),
    batch_norm,
]


def random_graph(seed):
    """A graph in which each step is applied to an input of some unknown sizes, and then another."""
    d = Draw(seed)
    sizes = [d.randint(2, 4) for _ in range(4 if seed % 2 else d.randint(2, 3))]
    declared = [d.choice([None, size]) for size in sizes[:-1]] + sizes[-1:]

    def build():
        x = placeholder("x", shape=declared)
        for first in STEPS:
            y = x
            for step in (first, d.choice(STEPS)):
                try:
                    y = step(d, y)
                except (ValueError, TypeError, IndexError):  # It does not suit this shape.
                    break

    return graph_def(build), declared, sizes


def values_for(message, model, x):
    """What each tensor is, as far as its node runs."""
    found = {}
    with graph_session(message, grappler=False) as session:
        pending = [[value for node in model.graph for value in node.outputs]]
        for values in pending:
            try:
                arrays = session.run([value.name for value in values], {"x:0": x})
                found.update(zip(values, map(np.asarray, arrays), strict=True))
            except tf.errors.OpError as error:
                failed = model.graph[error.op.name]
                behind = gr.ancestors([failed], lambda node: node.consumers)
                pending.append([value for value in values if value.node not in behind])
    return found


def is_empty(convolution, arrays):
    x, weights = (arrays[value] for value in convolution.inputs)
    return not x.size or (convolution.attrs["padding"] == "VALID" and x.shape[1] < len(weights))


def evaluate(size, arrays):
    known = [
        arrays[s.tensor].flat[s.index] if s.is_element else arrays[s.tensor].shape[s.index]
        for s in symbols_of(size)
    ]
    return math.prod(known, start=size.factor) if known else size


@pytest.mark.parametrize("seed", range(6))
def test_dims_are_the_sizes_that_tensors_have(seed):
    message, declared, sizes = random_graph(seed)
    model = gr.from_proto(message)
    ctx = gr.Context(model)
    unknown = [axis for axis, size in enumerate(declared) if size is None]
    # Sizes of 1 broadcast, and with 0 a Reshape infers its -1 in another way.
    for changes in ({}, dict.fromkeys(unknown[-1:], 1), dict.fromkeys(unknown[:1], 0)):
        shape = [changes.get(axis, size) for axis, size in enumerate(sizes)]
        arrays, meanings = values_for(message, model, np.ones(shape)), {}
        # With oneDNN, a convolution whose result is empty returns the shape of its input.
        convolutions = model.graph.find("Conv2D", "DepthwiseConv2dNative")
        empty = [n for n in convolutions if n.inputs[0] in arrays and is_empty(n, arrays)]
        wrong = gr.ancestors(empty, lambda node: node.consumers)
        for value, array in arrays.items():
            if value.node in wrong or (value.node.op == "FusedBatchNormV3" and value.index):
                continue
            for symbols, actual in ((ctx.dims(value), array.shape), (ctx.sizes(value), array.flat)):
                for size, number in zip(symbols or (), actual, strict=symbols is not None):
                    assert evaluate(size, arrays) == number, (value, shape)
                    assert meanings.setdefault(size, number) == number, (value, shape)


def run_alone(node, message, operands):
    proto = next(each for each in message.node if each.name == node.name)
    attrs = [item for name in proto.attr for item in (name, node.attrs[name])]
    attrs = [as_eager(item) for item in attrs]
    inputs = list(map(tf.constant, operands))
    return execute(node.op.encode(), len(node.outputs), inputs, tuple(attrs), context())[0]


def as_eager(attr):
    return (
        list(map(as_eager, attr))
        if isinstance(attr, list)
        else int(attr)
        if isinstance(attr, gr.DType)
        else attr
    )


@pytest.mark.parametrize("seed", range(6))
def test_permuting_a_parallel_axis_permutes_the_results(seed):
    message, _, sizes = random_graph(seed)
    model, rng = gr.from_proto(message), np.random.default_rng(seed)
    ctx = gr.Context(model)
    arrays = values_for(message, model, rng.normal(size=sizes))
    checked = set()
    for node in model.graph:
        axes = ctx.axes(node) if all(v in arrays for v in node.outputs) else None
        for axis, label in enumerate(axes.outputs[0] if axes else ()):
            order = np.roll(range(arrays[node.outputs[0]].shape[axis]), 1)
            if axes.kind(label) != "parallel" or len(order) < 2:
                continue
            operands = [arrays[value] for value in node.inputs]
            for slot, along in axes.backward(axis).items():
                assert axes.forward(slot, along) == axis
                if not (axes.broadcasts and operands[slot].shape[along] == 1):
                    operands[slot] = operands[slot].take(order, along)
            actual = run_alone(node, message, operands)
            expected = arrays[node.outputs[0]].take(order, axis)
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=f"{node}, {axis}")
            checked.add(node.op)
    assert len(checked) > 25


def context_of(build, **shapes):
    model = gr.from_proto(
        graph_def(lambda: build(*(placeholder(k, shape=v) for k, v in shapes.items())))
    )
    return model.graph, gr.Context(model)


def test_sizes_survive_flattening_and_broadcasting():
    def build(x, mask):
        rows = tf.tensordot(x, tf.ones([4, 6]), 1)
        heads = tf.reshape(rows, [tf.shape(x)[0], -1, 2, 3], name="heads")
        tf.reshape(heads, [-1, 3], name="flat")
        tf.add(tf.multiply(x, mask, name="masked"), x, name="again")

    graph, ctx = context_of(build, x=[None, None, 4], mask=[None, 1, 1])
    (batch, length, _), dims = ctx.dims(graph.value("x")), lambda name: ctx.dims(graph.value(name))

    assert dims("heads") == (batch, length, 2, 3)
    assert dims("flat") == (batch * length * 2, 3)
    assert dims("masked") == dims("again") != dims("x")
    kinds = [label.kind for label in ctx.axes(graph["flat"]).inputs[0]]
    assert kinds == ["indexed", "indexed", "indexed", "parallel"]


def test_dims_follow_an_edit():
    graph, ctx = context_of(lambda x, y: tf.abs(tf.negative(x, "n"), "a"), x=[None], y=[None])
    assert ctx.dims(graph.value("a")) == ctx.dims(graph.value("x"))

    graph["n"].set_input(0, graph.value("y"))

    assert ctx.dims(graph.value("a")) == ctx.dims(graph.value("y")) != ctx.dims(graph.value("x"))


def test_dims_follow_an_edit_that_makes_a_rank_known():
    def build(x, y):
        tf.reshape(tf.abs(tf.negative(x, "n")), [-1, 3], name="rows")

    graph, ctx = context_of(build, x=None, y=[None, 3])
    assert ctx.dims(graph.value("rows")) != ctx.dims(graph.value("y"))

    graph["n"].set_input(0, graph.value("y"))

    assert ctx.dims(graph.value("rows")) == ctx.dims(graph.value("y"))


def test_dims_follow_an_edit_that_makes_a_size_unknown():
    graph, ctx = context_of(lambda x, y: tf.abs(tf.negative(x, "n"), "a"), x=[2, 3], y=[None, 3])
    assert ctx.dims(graph.value("a")) == (2, 3)

    graph["n"].set_input(0, graph.value("y"))

    assert ctx.dims(graph.value("a")) == ctx.dims(graph.value("y"))
