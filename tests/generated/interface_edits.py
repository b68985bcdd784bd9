"""Examples of the passes that edit an interface, and how a caller follows each of them.

They change what is asked of a model and under which names, but none changes an answer.
"""

import dataclasses
import functools
import tempfile

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

BIND = "bind_inputs(values={'flag': True})"
EXPOSE = "expose(outputs={'exposed': 'AddV2'})"
EXTRACT = "extract(outputs=['y', 'done'])"
KEEP = "keep_signatures(names=['main'])"
RENAME_SIGNATURE = "rename_signatures(mapping={'main': 'serving_default'})"
RENAMES = {
    "rename_inputs(mapping={'x': 'image'})": {"x": "image", "x:0": "image:0"},
    "rename_outputs(mapping={'done': 'end'})": {"done": "end", "done:0": "end:0"},
    RENAME_SIGNATURE: {"main": "serving_default"},
    EXTRACT: {"main": "serving_default"},
}
TOP_K = "add_top_k(output='y', k=1, labels=['first', 'second'])"
DECODE = "decode_images(input='pixels')"
THROUGH_EXAMPLES = "parse_examples(features=['rows']),unparse_examples"
_OTHER = "IDENTITY"  # Stands for a path, so that a saved case can be replayed.
JOINS = [
    f"prepend(model='{_OTHER}/x', connect={{'x': 'x'}}, signature='main')",
    f"append(model='{_OTHER}/y', connect={{'y': 'y'}}, signature='main')",
]
STRIP = "strip_unused_nodes"
_WITH_ONE_OUTPUT = {"Placeholder", "PlaceholderWithDefault", "Const", "Identity", "AddV2", "Mul"}
UNORDER = "remove_control_dependencies"
FOR_EXPORTS = [*JOINS, TOP_K, DECODE, UNORDER, "add_warmup"]
STEPS = [
    TOP_K,
    DECODE,
    THROUGH_EXAMPLES,
    *JOINS,
    BIND,
    EXPOSE,
    KEEP,
    *RENAMES,
    "set_input_shapes(shapes={'x': [None, 2]})",
    "set_input_shapes(shapes={'rows': None})",
]


def applicable(pipeline, recipe):
    """Without the steps that need what a model lacks: signatures, an image, or no effects."""
    unfit = [EXTRACT, KEEP, RENAME_SIGNATURE, TOP_K, *JOINS] if recipe.layout == "graph_def" else []
    unfit += [] if recipe.layout == "export" else [DECODE]
    unfit += [UNORDER] if "stateful" in recipe.traits else []
    return [step for step in pipeline if step not in unfit]


def with_paths(step):
    """The step as it can be run."""
    return step.replace(_OTHER, _identity_models().name) if step in JOINS else step


@functools.cache
def _identity_models():
    """A folder of models that change nothing, by way of variables whose names are taken."""
    folder = tempfile.TemporaryDirectory()

    def save(key, shape):
        module = tf.Module()
        module.weights = tf.Variable(2.0, name="weights")
        module.total = tf.Variable(0.5, name="total")
        spec = tf.TensorSpec(shape, name=key)
        identity = tf.function(
            lambda value: {key: value * module.weights * module.total}, [spec], autograph=False
        )
        tf.saved_model.save(module, f"{folder.name}/{key}", identity)

    save("x", [2, 2])
    save("y", [None, 2])
    return folder


def narrowed(model, pipeline):
    """The model with only such calls as can still be made after the pipeline."""
    calls = model.calls
    if KEEP in pipeline or EXTRACT in pipeline:
        calls = [(key, feeds) for key, feeds in calls if key == "main"]
    if STRIP in pipeline and model.recipe.layout == "graph_def":  # Inner inputs must now be fed.
        ops = {f"{node.name}:0": node.op for node in model.graph_def.node}
        undeclared = [name for name, op in ops.items() if op == "PlaceholderWithDefault"]
        inputs = set(model.interface.get("inputs") or undeclared)
        keeps_names = all(ops.get(name) in _WITH_ONE_OUTPUT for name in inputs)
        calls = [
            (asked, feeds)
            for asked, feeds in calls
            if not feeds or (keeps_names and inputs <= feeds.keys())
        ]
    if BIND in pipeline:
        calls = [
            (asked, {key: _is_flag(key) or value for key, value in feeds.items()})
            for asked, feeds in calls
        ]
    return dataclasses.replace(model, calls=calls)


def followed(model, pipeline, rewritten):
    """The model with its calls as they are spelled after the pipeline."""
    calls = []
    for asked, feeds in model.calls:
        asked = tf.nest.map_structure(lambda name: _renamed(name, pipeline), asked)
        feeds = {
            _renamed(key, pipeline): value
            for key, value in feeds.items()
            if not (BIND in pipeline and _is_flag(key))
        }
        if DECODE in pipeline and "pixels" in feeds:
            images = feeds["pixels"].astype(np.uint8)
            feeds["pixels"] = np.array([tf.io.encode_png(each).numpy() for each in images], object)
        if EXTRACT in pipeline:  # It keeps only the inputs that it needs.
            feeds = {key: feeds[key] for key in _input_keys(rewritten, asked)}
        calls.append((asked, feeds))
    return dataclasses.replace(model, calls=calls)


def assert_added_outputs(results, pipeline):
    """The outputs of `add_top_k` name a best score, as far as later passes keep the scores."""
    for result in results if TOP_K in pipeline else ():
        if "top_indices" in result:
            y, best = result["y"], result["top_indices"]
            for scores in (result["top_scores"], np.take_along_axis(y, best, -1)):
                np.testing.assert_allclose(scores, y.max(-1, keepdims=True), 0.02, 1e-3)
            assert (result["top_labels"] == np.array([b"first", b"second"], object)[best]).all()


def comparable(results, pipeline):
    """Results from before or after the pipeline, with the keys that both have, as spelled after."""
    lost = {"exposed", "top_scores", "top_indices", "top_labels"}
    lost |= {"inner"} if EXTRACT in pipeline else set()
    return [
        {_renamed(key, pipeline): value for key, value in result.items() if key not in lost}
        if isinstance(result, dict)
        else result
        for result in results
    ]


def _is_flag(key):
    return key in ("flag", "flag:0")


def _renamed(name, pipeline):
    names = {old: new for step in RENAMES if step in pipeline for old, new in RENAMES[step].items()}
    return names.get(name, name)


def _input_keys(folder, signature):
    proto = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return proto.meta_graphs[0].signature_def[signature].inputs
