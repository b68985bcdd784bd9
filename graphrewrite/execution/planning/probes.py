"""Nodes that record values while a copy of a model runs, from inside any function or loop.

Each probe inserts its value as a key into one table that they all share.
"""

from typing import Any

import numpy as np

from graphrewrite import ops
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import MUST_COMPILE
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import wrap_tensor
from graphrewrite.runtime import schema
from graphrewrite.runtime.worker.messages import Array, Run, TensorKey

UNDEFINED_ON_NAN = ops.CONTRACTIONS | {
    "Max",
    "Min",
    "ArgMax",
    "ArgMin",
    "TopKV2",
    "MaxPool",
    "Softmax",
}


def record(b: Builder, key: Value) -> Node:
    """The node that records a scalar. Something has to wait for it."""
    insert: Node = b.LookupTableInsertV2(
        b.MutableHashTableV2(**table_attrs(key.dtype)), key, 0, Tout=DType.INT64
    )
    return insert


def parse_tensor(data: bytes) -> Array:
    """The value of a tensor that a probe has serialized."""
    return wrap_tensor(schema.TensorProto.FromString(data)).numpy()


def table_attrs(key_dtype: DType | None) -> dict[str, Any]:
    """The attributes of the shared table."""
    return {"shared_name": "graphrewrite_probe", "key_dtype": key_dtype, "value_dtype": DType.INT64}


def finish(copy: Model, key_dtype: DType) -> Run:
    """Lets a copy with probes run. Returns the request that reads and clears what they record."""
    marked = [node.attrs for graph in copy.graphs for node in graph.nodes]
    for attrs in (*marked, *(function.attrs for function in copy.functions.values())):
        if attrs.get(MUST_COMPILE):  # XLA cannot compile a probe.
            del attrs[MUST_COMPILE]
    b = Builder(copy.graph)
    table = b.MutableHashTableV2(**table_attrs(key_dtype))
    keys, _ = b.LookupTableExportV2(table, Tkeys=key_dtype, Tvalues=DType.INT64)
    clear = b.LookupTableRemoveV2(table, keys)
    fetches = (TensorKey(keys.name, keys.name),)
    return Run(signature=None, feeds={}, fetches=fetches, targets=(clear.name,))


def shrinking_convolutions(scope: Scope) -> list[Node]:
    """The convolutions without padding, whose result is empty if the input is a little small."""
    nodes = scope.find(*ops.GROUPABLE_CONVOLUTIONS, "DepthwiseConv2dNative")
    return [node for node in nodes if node.attrs.get("padding") == "VALID"]


def assert_input_covers_filter(convolution: Node) -> None:
    """Makes a convolution fail where its result would be empty.

    oneDNN's kernels return uninitialized memory of the input's shape there (TensorFlow 2.22).
    """
    b, (data, weights) = Builder(convolution), convolution.inputs
    rank = ops.CONVOLUTION_RANKS[convolution.op]
    first = 2 if convolution.is_channels_first else 1
    axes = np.arange(first, first + rank - 2, dtype=np.int32)
    dilations = np.array(convolution.attrs["dilations"], np.int32)[axes]
    extents = b.Gather(b.Shape(data), axes)
    spans = b.Mul(b.Sub(b.Gather(b.Shape(weights), axes - first), 1), dilations)
    fits = b.All(b.Greater(extents, spans), 0)
    reason = b.constant(b"the input of a convolution is smaller than its filter")
    convolution.add_control_inputs([b.Assert(fits, [reason, extents])])


def assert_defined_on_operands(node: Node) -> None:
    """Makes one of `UNDEFINED_ON_NAN` fail where its result would depend on the kernel.

    A fused product may turn NaN into 0, and the order of a sum decides between NaN and infinity.
    """
    b = Builder(node)
    for value in node.inputs:
        if value.dtype and value.dtype.is_floating and not value.constant:
            is_product = node.op in ops.CONTRACTIONS
            is_defined = b.IsFinite(value) if is_product else b.LogicalNot(b.IsNan(value))
            reason = b.constant(b"NaN or infinity reaches an op that does not define the result")
            node.add_control_inputs([b.Assert(b.All(b.Reshape(is_defined, [-1]), 0), [reason])])
