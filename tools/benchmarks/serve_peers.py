"""The recipes that `serve` is compared with, made of TensorFlow's own tools.

    python tools/benchmarks/serve_peers.py {grappler,optimize_for_inference} EXPORT OUT

Each freezes the default signature, optimizes the graph, and wraps it in a SavedModel again, so
that one loader reads every contestant.
"""

import argparse
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2_as_graph,
)
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.tools import optimize_for_inference_lib

SIGNATURE = "serving_default"


def freeze(export: Path):
    """A MetaGraph with one signature and its weights as constants."""
    root = tf.saved_model.load(str(export))
    function = root.signatures[SIGNATURE]
    # Loops stay functional: the session lowers them itself, and neither optimizer can break them.
    frozen, graph_def = convert_variables_to_constants_v2_as_graph(
        function, lower_control_flow=False
    )
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta_graph.meta_info_def.tensorflow_version = tf.__version__
    signature = meta_graph.signature_def[SIGNATURE]
    for infos, keys, tensors in (
        (signature.inputs, function.structured_input_signature[1], frozen.inputs),
        (signature.outputs, function.structured_outputs, frozen.outputs),
    ):
        for key, tensor in zip(sorted(keys), tensors, strict=True):
            infos[key].name = tensor.name
            infos[key].dtype = tensor.dtype.as_datatype_enum
            infos[key].tensor_shape.CopyFrom(tensor.shape.as_proto())
    return meta_graph


def grappler(meta_graph):
    """The default optimizers, with the signature as the nodes to keep."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return tf_optimizer.OptimizeGraph(config, meta_graph)


def optimize_for_inference(meta_graph):
    signature = meta_graph.signature_def[SIGNATURE]
    inputs, outputs = list(signature.inputs.values()), list(signature.outputs.values())
    graph_def = optimize_for_inference_lib.optimize_for_inference(
        meta_graph.graph_def,
        [info.name.partition(":")[0] for info in inputs],
        [info.name.partition(":")[0] for info in outputs],
        [info.dtype for info in inputs],
    )
    # The tool drops both, and a graph with a loop or a call does not load without its functions.
    graph_def.library.CopyFrom(meta_graph.graph_def.library)
    graph_def.versions.CopyFrom(meta_graph.graph_def.versions)
    return graph_def


def main() -> None:
    recipes = {recipe.__name__: recipe for recipe in (grappler, optimize_for_inference)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", choices=recipes)
    parser.add_argument("export", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    meta_graph = freeze(args.export)
    meta_graph.graph_def.CopyFrom(recipes[args.recipe](meta_graph))
    model = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    args.out.mkdir(parents=True)
    (args.out / "saved_model.pb").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
