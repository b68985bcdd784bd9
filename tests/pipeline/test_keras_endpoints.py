"""An edit reaches the method `serve` and both signatures of a Keras export."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import export
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model

keras = pytest.importorskip("keras", minversion="3")

A, B = np.float32([[1, 2], [3, 5]]), np.float32([[7, 1], [0, 2]])
KEEP_ONE = "keep_signatures(names=['serving_default'])"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`pair` returns 3 * (a - b), and `keyed` that too, from and in a dict."""
    folder = tmp_path_factory.mktemp("endpoints")
    a, b = (keras.Input((2,), name=name) for name in "ab")
    kernel = keras.initializers.Identity(3)
    y = keras.layers.Dense(2, kernel_initializer=kernel)(keras.layers.Subtract(name="gap")([a, b]))
    keras.Model([a, b], y).export(str(folder / "pair"), verbose=False)
    keras.Model({"a": a, "b": b}, {"y": y}).export(str(folder / "keyed"), verbose=False)
    raw, extra = (tf.TensorSpec([None, 2], name=name) for name in ("raw", "extra"))
    export(folder / "half", lambda raw: {"a": raw / 2}, raw)
    export(folder / "sum", lambda raw, extra: {"a": raw + extra}, raw, extra)
    export(folder / "ends", lambda raw: {"low": raw - 1, "high": raw + 1}, raw)
    return folder


def edited(source, passes, target):
    gr.run(model := gr.load(source), passes.replace("@", f"{source.parent}/"))
    gr.save(model, target)
    return target


Y = 3 * (A - B)
EDITS = {
    "prepend": ("pair", "prepend(model='@half')", [2 * A, B], Y),
    "prepend_by_name": ("pair", "prepend(model='@half', signature='serve')", [2 * A, B], Y),
    "more_inputs": ("pair", "prepend(model='@sum')", {"raw": A - B, "extra": B, "b": B}, Y),
    "append": ("pair", "append(model='@half')", [A, B], Y / 2),
    "more_outputs": ("pair", "append(model='@ends')", [A, B], {"low": Y - 1, "high": Y + 1}),
    "after_rename": (
        "pair",
        "rename_inputs(mapping={'a': 'b', 'b': 'a'}),prepend(model='@half')",
        [A, 2 * B],
        Y,
    ),
    "only_default": ("pair", f"{KEEP_ONE},append(model='@half')", [A, B], Y / 2),
    "renamed": (
        "pair",
        "rename_signatures(mapping={'serve': 'z'}),append(model='@half')",
        [A, B],
        Y / 2,
    ),
    "bind": ("pair", f"bind_inputs(values={{'a': {A.tolist()}}})", [B], Y),
    "bind_key": ("keyed", f"bind_inputs(values={{'b': {B.tolist()}}}),serve", {"a": A}, {"y": Y}),
    "extract": ("pair", "extract(outputs=['gap_1/Sub'])", [A, B], A - B),
    "expose": (
        "keyed",
        "expose(outputs={'d': 'gap_1/Sub'})",
        {"a": A, "b": B},
        {"y": Y, "d": A - B},
    ),
    "top_k": ("pair", "add_top_k(output='output_0', k=1)", [A, B], Y),
    "pinned": (
        "pair",
        "set_input_shapes(shapes={'b': [2, 2]}),append(model='@half')",
        [A, B],
        Y / 2,
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_method_answers_with_the_edit(name, folder, tmp_path):
    source, passes, argument, expected = EDITS[name]
    gap = next(n.name for g in gr.load(folder / source).graphs for n in g.find("Sub"))
    result = edited(folder / source, passes.replace("gap_1/Sub", gap), tmp_path / "out")

    loaded = tf.saved_model.load(result)
    actual = loaded.serve(argument)

    tf.nest.map_structure(np.testing.assert_allclose, actual, expected)


def test_a_signature_that_is_not_a_twin_stays_as_it_was(folder, tmp_path):
    archive, spec = keras.export.ExportArchive(), [tf.TensorSpec([None, 2], name="a")]
    archive.add_endpoint("first", lambda a: a + 1, spec)
    archive.add_endpoint("second", lambda a: a - 1, spec)
    archive.write_out(str(folder / "archive"))

    loaded = tf.saved_model.load(
        edited(folder / "archive", "prepend(model='@half')", tmp_path / "out")
    )

    np.testing.assert_allclose([loaded.first(A), loaded.second(A)], [A / 2 + 1, A - 1])


def test_both_signatures_and_a_second_command_get_the_join(folder, tmp_path):
    first = edited(folder / "pair", "prepend(model='@half')", folder / "first")
    result = edited(first, "append(model='@half')", tmp_path / "out")

    calls = [(key, {"raw": 2 * A, "b": B}) for key in ("serve", "serving_default")]
    for loader in LOADERS:
        assert_same_values([{"a": Y / 2}] * 2, run_saved_model(result, calls, loader))
    np.testing.assert_allclose(keras.layers.TFSMLayer(str(result))([2 * A, B]), Y / 2)


def test_a_method_that_takes_more_than_its_signature_stays_and_is_named(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: {"y": x + 1}, input_signature=[tf.TensorSpec([None, 2])])
    pinned = tf.function(lambda x: module.f(x), input_signature=[tf.TensorSpec([2, 2])])
    tf.saved_model.save(module, str(tmp_path / "in"), signatures={"f": pinned})
    gr.run(model := gr.load(tmp_path / "in"), "inline_functions")
    (addition,) = model.graph.find("AddV2")
    model.graph.replace(addition, gr.Builder(addition).Sub(*addition.inputs))

    with pytest.warns(gr.ModelWarning, match="`f` keeps its old inputs, and so lacks this edit"):
        gr.save(model, tmp_path / "out")

    loaded = tf.saved_model.load(str(tmp_path / "out"))
    np.testing.assert_array_equal(loaded.signatures["f"](x=A)["y"], A - 1)
    np.testing.assert_array_equal(loaded.f(A[:1])["y"], A[:1] + 1)
