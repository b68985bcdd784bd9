"""Runs models in TensorFlow itself. Nothing here uses graphrewrite, so it can judge a rewrite.

    run_graph(graph_def, ["y:0"], {"x:0": 1.0})                       # [array]
    run_saved_model(folder, [("serving_default", {"x": 1.0})], "v2")  # [{"y": array}]
    assert_same_results(before_folder, after_folder, calls)

Every run starts from a fresh load. These keywords say how a model runs:

    cpus            how many logical CPU devices there are ("v2" has those of the eager context)
    soft_placement  whether a node may run elsewhere than it asks to
    grappler        whether TensorFlow's own optimizers run
    inlining        whether a Session inlines calls even without them, as "v2" always does
"""

import contextlib
import copy
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tests.support import c_api

LOADERS = ("session", "v2", "cc")
"""The Session loader, `tf.saved_model.load`, and the C++ loader behind TF Serving."""

PYTHON_LOADERS = ("session", "v2")


def session_config(*, cpus=4, soft_placement=True, grappler=True, inlining=False):
    config = tf.compat.v1.ConfigProto(
        device_count={"CPU": cpus}, allow_soft_placement=soft_placement
    )
    config.graph_options.optimizer_options.do_function_inlining = inlining
    if not grappler:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


@contextlib.contextmanager
def graph_session(graph_def, **settings):
    """A Session on `graph_def`, whose variables last from one `run` to the next."""
    graph_def = copy.deepcopy(graph_def)  # The importer fills in default attrs in place.
    if not settings.get("grappler", True):
        _keep_grappler_out_of_calls(graph_def)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    with tf.compat.v1.Session(graph=graph, config=session_config(**settings)) as session:
        yield session


def run_graph(graph_def, fetches, feeds=None, **settings):
    """The values of `fetches`, a tensor name or a list or dict of them."""
    with graph_session(graph_def, **settings) as session:
        return session.run(fetches, feeds)


def run_saved_model(folder, calls, loader="session", *, tags=("serve",), **settings):
    """Makes the calls, each `(signature key, {input key: value})`, in order.

    Returns one `{output key: array}` for each call. Inputs must be dense.
    """
    run = {"session": _run_in_session, "v2": _run_in_v2, "cc": _run_in_cc}[loader]
    with contextlib.ExitStack() as cleanup:
        if not settings.get("grappler", True) and Path(folder, "saved_model.pb").exists():
            folder = cleanup.enter_context(_copy_without_grappler(Path(folder)))
        return run(os.fspath(folder), list(tags), calls, **settings)


def assert_same_results(before, after, calls, *, loaders=LOADERS, rtol=0, atol=0, **settings):
    """Asserts that two SavedModel folders answer `calls` alike in each of the loaders."""
    assert calls and loaders, "nothing to compare"
    for loader in loaders:
        expected = run_saved_model(before, calls, loader, **settings)
        actual = run_saved_model(after, calls, loader, **settings)
        assert_same_values(expected, actual, rtol=rtol, atol=atol, where=f"{loader} loader, call")


def assert_same_values(expected, actual, *, rtol=0, atol=0, where="result"):
    """Asserts equal nesting, dtypes, shapes and values. Tolerances apply to floats alone."""
    if isinstance(expected, dict):
        assert expected.keys() == actual.keys(), f"{where}: {[*expected]} became {[*actual]}"
        pairs = [(key, expected[key], actual[key]) for key in expected]
    elif isinstance(expected, list | tuple):
        assert len(expected) == len(actual), f"{where}: {len(expected)} became {len(actual)} items"
        pairs = zip(range(len(expected)), expected, actual, strict=True)
    else:
        _assert_same_array(_as_array(expected), _as_array(actual), rtol, atol, where)
        return
    for key, old, new in pairs:
        assert_same_values(old, new, rtol=rtol, atol=atol, where=f"{where}[{key!r}]")


def _assert_same_array(expected, actual, rtol, atol, where):
    assert expected.dtype == actual.dtype, f"{where}: {expected.dtype} became {actual.dtype}"
    assert expected.shape == actual.shape, f"{where}: {expected.shape} became {actual.shape}"
    if expected.dtype == tf.bfloat16.as_numpy_dtype:
        expected, actual = expected.astype(np.float32), actual.astype(np.float32)
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=where)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=where)


def _as_array(value):
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


def _keep_grappler_out_of_calls(graph_def):
    """A partitioned call optimizes its function by its own config, not by the session's."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    for nodes in [graph_def.node, *(function.node_def for function in graph_def.library.function)]:
        for node in nodes:
            if node.op in ("PartitionedCall", "StatefulPartitionedCall"):
                node.attr["config_proto"].s = config.SerializeToString()


@contextlib.contextmanager
def _copy_without_grappler(folder):
    saved_model = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    for meta_graph in saved_model.meta_graphs:
        _keep_grappler_out_of_calls(meta_graph.graph_def)
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name != "saved_model.pb":
                Path(scratch, path.name).symlink_to(path.resolve())
        Path(scratch, "saved_model.pb").write_bytes(saved_model.SerializeToString())
        yield scratch


def _run_in_session(folder, tags, calls, **settings):
    with tf.compat.v1.Session(graph=tf.Graph(), config=session_config(**settings)) as session:
        meta_graph = tf.compat.v1.saved_model.loader.load(session, tags, folder)
        return _call_signatures(meta_graph, calls, session.run)


def _run_in_cc(folder, tags, calls, **settings):
    config = session_config(**settings).SerializeToString()
    with c_api.load_saved_model(folder, tags, config) as (serialized, run):
        return _call_signatures(tf.compat.v1.MetaGraphDef.FromString(serialized), calls, run)


def _call_signatures(meta_graph, calls, run):
    results = []
    for key, inputs in calls:
        if key not in meta_graph.signature_def:
            raise KeyError(f"No signature {key!r} among {sorted(meta_graph.signature_def)}")
        signature = meta_graph.signature_def[key]
        infos = dict(signature.inputs)
        feeds = {infos[k].name: _typed(value, infos[k].dtype) for k, value in inputs.items()}
        fetches = {k: _tensor_names(info) for k, info in sorted(signature.outputs.items())}
        values = run(tf.nest.flatten(fetches), feeds)
        results.append(tf.nest.pack_sequence_as(fetches, [_as_array(v) for v in values]))
    return results


def _tensor_names(info):
    """The name of a dense tensor, or the names of a sparse or composite tensor's parts."""
    if info.HasField("coo_sparse"):
        coo = info.coo_sparse
        return [coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name]
    if info.HasField("composite_tensor"):
        return [_tensor_names(part) for part in info.composite_tensor.components]
    return info.name


def _typed(value, dtype):
    return np.asarray(value, dtype=tf.as_dtype(dtype).as_numpy_dtype)


def _run_in_v2(folder, tags, calls, *, soft_placement=True, grappler=True, **_session_settings):
    with _eager_settings(soft_placement, grappler):
        loaded = tf.saved_model.load(folder, tags=tags)
        return [_call_concrete(loaded.signatures[key], inputs) for key, inputs in calls]


def _call_concrete(function, inputs):
    specs = function.structured_input_signature[1]
    tensors = {k: tf.constant(_typed(v, specs[k].dtype), specs[k].dtype) for k, v in inputs.items()}
    outputs = {}
    for key, value in sorted(function(**tensors).items()):
        parts = [_as_array(part.numpy()) for part in tf.nest.flatten(value, expand_composites=True)]
        outputs[key] = parts[0] if isinstance(value, tf.Tensor) else parts
    return outputs


@contextlib.contextmanager
def _eager_settings(soft_placement, grappler):
    def apply(soft, optimizer_off):
        tf.config.set_soft_device_placement(soft)
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": optimizer_off})

    options = tf.config.optimizer.get_experimental_options()
    previous = tf.config.get_soft_device_placement(), options.get("disable_meta_optimizer", False)
    apply(soft_placement, not grappler)
    try:
        yield
    finally:
        apply(*previous)
