"""Examples of the passes that edit an interface, and how a caller follows each of them.

They change what is asked of a model and under which names, but none changes an answer.
"""

import dataclasses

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
STEPS = [
    BIND,
    EXPOSE,
    KEEP,
    *RENAMES,
    "set_input_shapes(shapes={'x': [None, 2]})",
    "set_input_shapes(shapes={'rows': None})",
]


def applicable(pipeline, layout):
    """Without the steps that need signatures, if there are none."""
    needs_signatures = (EXTRACT, KEEP, RENAME_SIGNATURE)
    return [step for step in pipeline if layout != "graph_def" or step not in needs_signatures]


def narrowed(model, pipeline):
    """The model with only such calls as can still be made after the pipeline."""
    calls = model.calls
    if KEEP in pipeline or EXTRACT in pipeline:
        calls = [(key, feeds) for key, feeds in calls if key == "main"]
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
        if EXTRACT in pipeline:  # It keeps only the inputs that it needs.
            feeds = {key: feeds[key] for key in _input_keys(rewritten, asked)}
        calls.append((asked, feeds))
    return dataclasses.replace(model, calls=calls)


def comparable(results, pipeline):
    """Results from before or after the pipeline, with the keys that both have, as spelled after."""
    lost = {"exposed", "inner"} if EXTRACT in pipeline else {"exposed"}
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
