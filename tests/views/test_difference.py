import json
import random
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

import graphrewrite as gr
from graphrewrite.views.difference import compare
from tests.support import graphs
from tests.support.views import (
    DEMO,
    add_function,
    calling,
    chain,
    demo_message,
    tangle,
    written,
)


def difference(a, b):
    return compare(gr.from_proto(a), gr.from_proto(b))


def changes(found):
    return [
        (graph.function_after, change.node, change.what, change.before, change.after)
        for graph in found.graphs
        for change in graph.changes
    ]


def export_keras(folder, padding="same"):
    layers = tf.keras.layers
    x = tf.keras.Input((6, 4), name="x")
    y = layers.Conv1D(4, 3, padding="same", activation="swish", groups=2, name="conv")(x)
    y = layers.MaxPooling1D(1, padding=padding, name="pool")(y)
    model = tf.keras.Model(x, layers.LSTM(2, name="lstm")(y), name="model")
    model.set_weights([np.full(weight.shape, 0.1) for weight in model.get_weights()])
    model.export(str(folder))
    return folder


def test_two_exports_are_the_same_and_one_attribute_is_one_change(tmp_path, cli, capsys):
    exports = []
    for name, padding in (("a", "same"), ("b", "same"), ("c", "valid")):
        tf.keras.backend.clear_session()
        tf.keras.utils.set_random_seed(0)
        exports.append(export_keras(tmp_path / name, padding))
    a, b, c = exports
    capsys.readouterr()
    assert set(gr.load(a).functions) != set(gr.load(b).functions)
    assert cli("diff", a, b) == (0, "The models are the same.\n", "")

    status, out, _ = cli("diff", a, c, "--json")
    found = json.loads(out)
    listed = {(c["what"], c["before"], c["after"]) for g in found["graphs"] for c in g["changes"]}
    assert (status, listed) == (1, {("attr padding", "'SAME'", "'VALID'")})
    assert not any(found[key] for key in ("interface", "functions", "metadata", "weights"))


def test_custom_gradients_and_tables_are_renumbered_too(tmp_path):
    def export(name, slope):
        def doubled(x):
            return tf.custom_gradient(lambda x: (x * 2, lambda dy: dy * slope))(x)

        keys = tf.lookup.KeyValueTensorInitializer([1], [2.0])
        table = tf.lookup.StaticHashTable(keys, 0.0)
        graphs.export(
            tmp_path / name,
            lambda x: doubled(doubled(x)) + table.lookup(tf.cast(x, tf.int32)),
            tf.TensorSpec([]),
            table=table,
        )
        return gr.load(tmp_path / name)

    a = export("a", 3.0)
    assert compare(a, export("b", 3.0)).is_same
    assert {change[-2:] for change in changes(compare(a, export("c", 4.0)))} == {
        ("float32[] 3", "float32[] 4")
    }


def test_order_defaults_and_encodings_do_not_count():
    a, b = chain("abc"), chain("abc")
    for graph, controls in ((a, ["^x", "^a"]), (b, ["^a", "^x"])):
        graph.node[3].input.extend(controls)
        graph.node.add(name="k", op="Const").attr["dtype"].type = 1
        graph.node[-1].attr["value"].tensor.MergeFrom(tf.make_tensor_proto(0.0, shape=[4]))
    a.node[4].attr["value"].tensor.float_val[:] = [1, 2]
    b.node[4].attr["value"].tensor.CopyFrom(tf.make_tensor_proto([1.0, 2, 2, 2]))
    b.node[0].attr["shape"].shape.unknown_rank = True
    b.node[2].input[0] = "a:0"
    b.node.reverse()
    assert difference(a, b).is_same


def test_device_counts_come_in_any_order():
    a, b = demo_message(), demo_message()
    cpu, gpu = (tf.compat.v1.ConfigProto(device_count={d: 1}).SerializeToString() for d in "CG")
    for message, config in ((a, cpu + gpu), (b, gpu + cpu)):
        for node in message.meta_graphs[0].graph_def.node:
            if "config_proto" in node.attr:
                node.attr["config_proto"].s = config
    assert difference(a, b).is_same


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (np.float32("nan"), np.float32("nan"), True),
        (np.float32(0.0), np.float32(-0.0), False),
        (np.arange(5000.0), np.where(np.arange(5000) == 2500, 0, np.arange(5000.0)), False),
        ([1, 2, 2], [1, 1, 2], False),
        ([[1, 2]], [[1], [2]], False),
        (["ab", "c"], ["a", "bc"], False),
    ],
)
def test_constants_are_compared_bit_for_bit(one, other, is_same):
    a, b = (graphs.graph_def(lambda value=value: tf.constant(value)) for value in (one, other))
    assert difference(a, b).is_same is is_same


def family(numbers, alphas, *, is_called):
    """Pairs of an outer and an inner function. Only the inner ones differ in content."""
    names = [(f"outer_{n}", f"inner_{n}") for n in numbers]
    graph = calling(*(outer for outer, _ in names if is_called))
    for (outer, inner), alpha in zip(names, alphas, strict=True):
        add_function(graph, outer, calls=[inner])
        add_function(graph, inner, alpha=alpha)
    graph.library.function.sort(key=lambda function: function.signature.name)
    return graph


@pytest.mark.parametrize("is_called", [True, False])
def test_many_functions_with_one_stem_find_their_partners(is_called):
    alphas = [index // 2 for index in range(60)]
    shuffled = random.Random(0).sample(range(60), 60)
    a = family(range(60), alphas, is_called=is_called)
    assert difference(a, family(shuffled, alphas, is_called=is_called)).is_same

    alphas[20] = 99
    found = difference(a, family(shuffled, alphas, is_called=is_called))
    assert changes(found) == [(f"inner_{shuffled[20]}", "leak", "attr alpha", "10", "99")]
    assert not found.functions


def test_calling_the_other_function_of_a_stem_is_a_difference():
    a, b = calling("f_1", "f_2"), calling("f_2", "f_1")
    shared, split = calling("f_1", "f_1"), calling("f_1", "f_2")
    for graph in (a, b, shared, split):
        add_function(graph, "f_1", alpha=1)
        add_function(graph, "f_2", alpha=2 if graph is a or graph is b else 1)
    assert [change[1:3] for change in changes(difference(a, b))] == [
        ("call0", "attr f"),
        ("call1", "attr f"),
    ]
    assert not difference(shared, split).is_same


def test_recursive_functions_are_compared():
    a = tangle()
    renumbered = re.sub(r"f_(\d+)", lambda m: f"f_{int(m[1]) * 7 % 300}", str(a))
    b = type(a)()
    text_format.Parse(renumbered, b)
    assert difference(a, b).is_same
    b.library.function[150].node_def[0].attr["alpha"].f = 2
    assert len(changes(difference(a, b))) == 1


def scalars(message, path=""):
    """Every scalar that is set, as its field's path, its owner, its field and its index."""
    for field, value in message.ListFields():
        here = f"{path}.{field.name}"
        if field.message_type is None:
            is_list = not isinstance(value, str | bytes | int | float)
            yield here, message, field, 0 if is_list else None
        elif hasattr(value, "ListFields"):
            yield from scalars(value, here)
        elif hasattr(value, "keys"):
            for key in sorted(value):
                if hasattr(value[key], "ListFields"):
                    yield from scalars(value[key], here)
        else:
            for item in value:
                yield from scalars(item, here)


def test_no_field_of_a_saved_model_is_overlooked():
    original, message = gr.from_proto(demo_message()), demo_message()
    overlooked = set()
    for path, (owner, field, index) in {p: rest for p, *rest in scalars(message)}.items():
        if ".stripped_op_list." in path:
            continue
        old = getattr(owner, field.name) if index is None else getattr(owner, field.name)[index]
        if field.type == FieldDescriptor.TYPE_BYTES:
            new = old[:-1] + b"?"
        else:
            new = (
                old + "y" if isinstance(old, str) else not old if old in (True, False) else old - 1
            )
            new = type(old)(new)
        if index is None:
            setattr(owner, field.name, new)
        else:
            getattr(owner, field.name)[index] = new
        if compare(original, gr.from_proto(message)).is_same:
            overlooked.add(path.removeprefix(".meta_graphs.meta_info_def."))
        if index is None:
            setattr(owner, field.name, old)
        else:
            getattr(owner, field.name)[index] = old
    assert overlooked == {"tensorflow_version", "tensorflow_git_version", "stripped_default_attrs"}


def test_numbers_in_node_names_count():
    assert not difference(chain(["dense_1"]), chain(["dense_2"])).is_same


def test_a_spelling_that_a_loader_rejects_counts():
    a, b = tangle(1), tangle(1)
    b.library.function[0].node_def[0].input[0] = "x:0"
    assert [change[1:3] for change in changes(difference(a, b))] == [("leak", "spelling")]


def test_unknown_fields_count():
    a, b = chain("a"), chain("a")
    b.node[1].MergeFromString(b"\xf8\x07\x01")
    assert [change[1:3] for change in changes(difference(a, b))] == [("a", "other fields")]


def test_weights_and_assets_are_compared(tmp_path, cli):
    def export(name, weights):
        variable = tf.Variable(weights)
        return graphs.export(tmp_path / name, lambda x: x * variable, tf.TensorSpec([]), v=variable)

    a, b = export("a", [1.0, 2.0]), export("b", [1.0, 2.5])
    status, out, _ = cli("diff", a, b)
    assert status == 1
    assert out.startswith("Weights\n  ~ v: float32[2], with other")

    c = shutil.copytree(a, tmp_path / "c")
    (a / "assets" / "words").write_text("one")
    (c / "assets" / "words").write_text("two")
    assert [change.what for change in compare(gr.load(a), gr.load(c)).files] == ["assets/words"]


@pytest.mark.parametrize("keras", [tf.keras, tf_keras])
def test_a_changed_weight_has_the_name_that_its_user_gave_it(tmp_path, keras):
    layers = [keras.layers.Dense(2, name=name) for name in ("body", "logits")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.export(tmp_path / "a")
    layers[0].bias.assign([1, 2])
    model.export(tmp_path / "b")
    (change,) = compare(gr.load(tmp_path / "a"), gr.load(tmp_path / "b")).weights
    assert change.what.endswith("body/bias")


def test_a_rewrite_is_shown_node_by_node(tmp_path, cli):
    cli("rewrite", DEMO, tmp_path / "out", "--passes=prepare,rename_outputs(mapping={'y': 'z'})")
    status, out, _ = cli("diff", DEMO, tmp_path / "out")
    assert status == 1
    assert out.startswith("Interface\n  - signature serving_default, output y: float32[?,4]")
    for line in ("  + xla_cluster_1: 1 node", "  - refined = Sigmoid(dense)", "Checkpoint: same."):
        assert line in out
    assert "  ~ two: device: (none) -> /device:CPU:0" in out


def test_long_lists_are_cut_unless_all_are_asked_for(tmp_path, cli):
    a = written(chain(["y"]), tmp_path / "a.pb")
    b = written(chain([*(f"n{i}" for i in range(500)), "y"]), tmp_path / "b.pb")
    assert "  + and 492 more; --all lists them" in cli("diff", a, b)[1]
    assert cli("diff", a, b, "--all")[1].count("\n  + n") == 500
