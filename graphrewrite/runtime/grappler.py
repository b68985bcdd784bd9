"""Runs TensorFlow's own graph optimizers."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Mapping, Sequence

from graphrewrite.errors import PassError
from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.schema import Proto

# Grappler has no list to ask for, and passes over a name that it does not know in silence.
OPTIMIZERS = (
    *("arithmetic", "auto_mixed_precision", "auto_mixed_precision_cpu"),
    *("auto_mixed_precision_onednn_bfloat16", "common_subgraph_elimination", "constfold"),
    *("debug_stripper", "dependency", "function", "layout", "loop", "memory", "pin_to_host"),
    *("pruning", "remap", "shape"),
)


def optimize(
    graph_def: Proto, optimizers: Sequence[str], *, feeds: Mapping[str, int], keep: Iterable[str]
) -> Proto:
    """An optimized GraphDef. `feeds` has the dtype of each tensor that a caller may supply."""
    tf = tf_import.tensorflow()
    from tensorflow.python.grappler import tf_optimizer

    meta_graph = schema.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(keep)  # Its word for fetches.
    for name, dtype in feeds.items():
        info = meta_graph.signature_def["feeds"].inputs[name]
        info.name, info.dtype, info.tensor_shape.unknown_rank = name, dtype, True
    fed_constants = _disguise_constants(meta_graph.graph_def, {n.split(":")[0] for n in feeds})
    for node in meta_graph.graph_def.node:
        if node.op == "Placeholder" and "shape" not in node.attr:  # It insists on this default.
            node.attr["shape"].shape.unknown_rank = True
    config = tf.compat.v1.ConfigProto()
    # For this executor Grappler does not lower If, Case and While to TF1 control flow, which would
    # lose their names, and which is for the loader to decide.
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    options = config.graph_options.rewrite_options
    options.optimizers.extend(optimizers)
    options.min_graph_nodes = -1
    options.disable_tfg_optimizer = True  # It would run although it is not in the list.
    options.fail_on_optimizer_errors = True
    try:
        result = tf_optimizer.OptimizeGraph(config, meta_graph)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise PassError(f"Grappler failed: {getattr(error, 'message', error)}") from None
    for node in result.node:
        if original := fed_constants.get(node.name):
            node.op = original.op
            node.attr["value"].CopyFrom(original.attr["value"])
            node.attr.pop("shape", None)
    _drop_stale_attrs(result, {*meta_graph.collection_def["train_op"].node_list.value})
    return result


def _disguise_constants(graph_def: Proto, fed: Container[str]) -> dict[str, Proto]:
    """Grappler would choose the branch of a Case by a Const, fed or not. Returns the originals."""
    originals = {}
    for node in graph_def.node:
        if node.op == "Const" and node.name in fed:
            originals[node.name] = copy.deepcopy(node)
            node.op = "Placeholder"
            node.attr.pop("value", None)
    return originals


def _drop_stale_attrs(graph_def: Proto, kept: Container[str]) -> None:
    """Grappler counts on its result being run, and never imported again."""
    nodes = [node for node in graph_def.node if node.name not in kept]
    for function in graph_def.library.function:
        function.attr.pop("_GrapplerSpecializedFunc", None)  # `tf.saved_model.load` rejects it.
        nodes += function.node_def
    for node in nodes:  # It has a node compute something else, and leaves the recorded shapes.
        if not node.op.startswith("Placeholder"):
            node.attr.pop("_output_shapes", None)
