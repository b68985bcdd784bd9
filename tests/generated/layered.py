"""Stacks of real layers, which TensorFlow traces, as a GraphDef or either kind of SavedModel.

The SavedModels are put together by hand, at a tenth of the cost of `tf.saved_model.save`.
"""

import dataclasses
import random

import numpy as np
import tensorflow as tf

from tests.generated import saved_models
from tests.generated.saved_models import Signature, Variable
from tests.generated.scopes import READ_ONLY, Body, Program, Scope, Type, Value
from tests.generated.spellings import (
    attention,
    formulas,
    images,
    linear,
    lookups,
    placement,
    recurrent,
    rows,
)
from tests.generated.spellings.network import ID_LIMIT, IDS_PER_EXAMPLE, Network

LAYOUTS = ("layers_graph_def", "layers_tf1", "layers_tf2")
LAYERS = {  # With relative frequencies, simplest first.
    linear.dense: 3,
    linear.normalized_dense: 3,
    linear.computed_weights: 2,
    linear.convolution: 6,
    images.image_block: 8,
    images.channels_first: 5,
    formulas.gelu: 11,
    formulas.rms_norm: 1,
    formulas.layer_norm: 12,
    attention.similarity: 4,
    attention.attention: 8,
    attention.stacked_heads: 1,
    rows.last_layer: 6,
    rows.ranker: 6,
    rows.padded_encoder: 13,
    lookups.one_table: 4,
    lookups.embeddings: 6,
    lookups.sparse_embeddings: 4,
    placement.gpu_hint: 6,
    placement.device_case: 5,
    placement.implementations: 6,
    recurrent.large_loop: 4,
    recurrent.recurrent: 11,
    recurrent.cudnn_rnn: 5,
}
TRAITS = {  # How many models in ten have each.
    "any_length": 6,
    "fixed_batch": 1,
    "batch_of_one": 3,  # It is declared, and at times three rows are fed, as TF Serving does.
    "rare_spellings": 4,
    "near_misses": 4,
    "shared_values": 4,
    "any_outputs": 1,  # As when a user names tensors of a graph, or exposes them.
    "rounding": 2,
    "annotations": 5,
    "grappler": 4,
    "python_loaders": 2,
    "saved_again": 1,  # What `tf.saved_model.load` returns is wrapped and saved.
}


@dataclasses.dataclass(frozen=True)
class GeneratedLayers:
    recipe: object
    graph_def: tf.compat.v1.GraphDef
    interface: dict  # `inputs` and `outputs`.
    calls: list  # As those of the other layouts of its kind.
    odd_calls: list  # With no rows, or with more than declared. The original may fail on them.
    proto: object = None
    checkpoint: dict | None = None


def needs_gpu(recipe):
    only_for_gpu = (recurrent.cudnn_rnn.__name__, images.channels_first.__name__)
    return any(name in only_for_gpu for name, _ in recipe.steps)


def has_padding(recipe):
    return any(name == rows.padded_encoder.__name__ for name, _ in recipe.steps)


def build(recipe, *, has_gpu=False):
    """Without a GPU, the model has no cuDNN and no channels first, and the same answers."""
    rng = random.Random(recipe.seed)
    width = rng.choice([4, 4, 6])
    length = None if "any_length" in recipe.traits else rng.choice([1, 3, 4, width])
    batch = rng.choice([2, width]) if "fixed_batch" in recipe.traits else None
    batch = 1 if "batch_of_one" in recipe.traits else batch
    specs = {
        "ids": tf.TensorSpec([batch, IDS_PER_EXAMPLE], rng.choice([tf.int32, tf.int64]), "ids"),
        "x": tf.TensorSpec([batch, length, width], name="x"),
    }
    net = Network(recipe, width, has_gpu=has_gpu)
    signature = _trace(net, recipe, specs)
    graph_def = net.graph.as_graph_def(add_shapes="annotations" in recipe.traits)

    def feeds(count):
        dice = np.random.default_rng(rng.getrandbits(32))
        ids = dice.integers(ID_LIMIT, size=(count, IDS_PER_EXAMPLE))
        x = dice.uniform(-1.5, 1.5, (count, length or rng.randint(1, 5), width))
        return {"ids": ids.astype(specs["ids"].dtype.as_numpy_dtype), "x": np.float32(x)}

    inputs = [*map(saved_models.tensor_name, signature.inputs.values())]
    outputs = [*map(saved_models.tensor_name, signature.outputs.values())]

    def call(count):
        if not net.has_checkpoint:
            return outputs, dict(zip(inputs, feeds(count).values(), strict=True))
        return "main", feeds(count)

    calls = [call(batch or count) for count in (2, 1, 3)]
    odd_calls = {None: [call(0)], 1: [call(3)]}.get(batch, [])
    stored = _saved(net, recipe, graph_def, signature) if net.has_checkpoint else ()
    interface = {"inputs": inputs, "outputs": outputs}
    return GeneratedLayers(recipe, graph_def, interface, calls, odd_calls, *stored)


def _trace(net, recipe, specs):
    layers = {layer.__name__: layer for layer in LAYERS}

    def main(ids, x):
        net.inputs, net.body, h = {"ids": ids, "x": x}, tf.compat.v1.get_default_graph(), x
        if net.has_checkpoint:  # A saver needs a variable.
            h *= net.variable(np.float32(0.9))
        for name, seed in recipe.steps:
            net.rng.seed(f"{recipe.seed} {seed}")
            y = layers[name](net, h)
            y.set_shape(x.shape)
            # Large values would make large rounding errors.
            h = tf.nn.softsign(y) + x if net.chance(0.7) else tf.sin(y)
        if "any_outputs" in recipe.traits and not needs_gpu(recipe):  # Its twin has other tensors.
            net.outputs[:0] = _some_tensors(net)
        return {f"inner_{k}": value for k, value in enumerate(net.outputs[:9])} | {"y": y}

    with net.graph.as_default():
        inputs = {k: tf.compat.v1.placeholder(s.dtype, s.shape, k) for k, s in specs.items()}
        with tf.name_scope("model"):  # Apart from the names that the saver takes.
            if recipe.layout != "layers_tf2":
                return Signature(_values(inputs), _values(main(**inputs)))
            function = tf.function(main, autograph=False).get_concrete_function(*specs.values())
            outputs = function(*inputs.values())
    return Signature(_values(inputs), _values(outputs), function.name.decode())


def _some_tensors(net):
    """Up to four, of those that are computed outside TF1's loops and branches."""
    nodes = [op for op in net.body.get_operations() if op.inputs and not op._control_flow_context]
    nodes = [op for op in nodes if op.type != "Switch"]
    floats = [tensor for op in nodes for tensor in op.outputs if tensor.dtype == tf.float32]
    return net.rng.sample(floats, min(4, len(floats)))


def _values(tensors):
    def value(tensor):
        shape = None if tensor.shape.rank is None else tuple(tensor.shape)
        return Value(tensor.op.name, tensor.name, Type(tensor.dtype, shape))

    return {key: value(tensor) for key, tensor in sorted(tensors.items())}


def _saved(net, recipe, graph_def, signature):
    """The SavedModel message and its checkpoint. Adds a saver to `graph_def`."""
    top = Scope(Program(dataclasses.replace(recipe, traits=()), []), Body(is_function=False))
    zero, variables = top.const(np.float32(0)), []
    for name, weights in net.variables.items():
        handle, type_ = Value(name, name, READ_ONLY), Type(tf.float32, weights.shape)
        zeros = top.op("Fill", top.const(np.int32(weights.shape)), zero, type=type_)
        top.ops("AssignVariableOp", handle, zeros, types=[], name=f"{name}/Assign")
        snapshot = top.op("ReadVariableOp", handle, type=type_, dtype=tf.float32)
        variables.append(Variable(handle, weights, f"{name}/Assign", snapshot))
    saver_def = saved_models.add_saver(top, variables)
    graph_def.node.extend(top.body.nodes.values())
    return saved_models.saved_model(graph_def, saver_def, {"main": signature}, variables)
