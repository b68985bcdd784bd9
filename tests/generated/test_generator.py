"""Generated models are valid and deterministic, as judged by TensorFlow alone."""

import pytest

from tests.generated import interface_edits, layered, models, oracle, properties, saved_models
from tests.support import loaders
from tests.support.versions import needs_keras_3

EVERY_STATEMENT = tuple((s.__name__, seed) for seed, s in enumerate(models.STATEMENTS))
SPECIAL_STATEMENTS = tuple((s.__name__, seed) for seed, s in enumerate(models.SPECIAL_STATEMENTS))


def every_node(graph_def):
    bodies = [function.node_def for function in graph_def.library.function]
    return [node for nodes in [graph_def.node, *bodies] for node in nodes]


@pytest.mark.parametrize("layout", ["graph_def", "tf1_saved_model", "tf2_saved_model"])
def test_every_way_of_running_gives_the_same_results(layout, tmp_path):
    traits = ("shuffled", "devices", "control_edges", "annotations", "lowering", "grappler")
    model = models.build(models.Recipe(EVERY_STATEMENT, layout, traits, body_size=2))
    source = model.graph_def
    if layout != "graph_def":
        saved_models.write(source := tmp_path, model.proto, model.checkpoint)

    expected = oracle.expectations(model, source)

    assert len(expected) == {"graph_def": 2, "tf1_saved_model": 3, "tf2_saved_model": 4}[layout]
    first = next(iter(expected.values()))
    for way, results in expected.items():
        loaders.assert_same_values(first, results, **(oracle.ROUNDING if way.grappler else {}))
    with pytest.raises(AssertionError):  # The outputs depend on the inputs.
        loaders.assert_same_values(first[-2], first[-4])


def test_a_recipe_always_builds_the_same_model():
    recipe = models.Recipe(EVERY_STATEMENT, traits=tuple(models.TRAITS))
    assert models.build(recipe).graph_def == models.build(recipe).graph_def


def test_models_hold_what_passes_act_on():
    recipes = [
        models.Recipe(EVERY_STATEMENT, traits=tuple(models.TRAITS), seed=seed) for seed in range(5)
    ]
    nodes = [node for recipe in recipes for node in every_node(models.build(recipe).graph_def)]
    ops = {node.op for node in nodes}
    assert ops >= {"If", "StatelessIf", "Case", "StatelessCase", "While", "DeviceIndex"}
    assert ops >= {"PartitionedCall", "StatefulPartitionedCall", "Switch", "NextIteration"}
    assert any(op.startswith("callee_") for op in ops)
    attrs = {key for node in nodes for key in node.attr}
    assert attrs >= {"_XlaMustCompile", "_class", "_mlir_assigned_device", "_output_shapes"}


def test_special_statements_give_their_passes_work():
    passes = ["lower_grouped_convs", "lower_uncommon_ops", "strip_debug_ops", "store_weights"]
    recipe = models.Recipe(SPECIAL_STATEMENTS, "tf1_saved_model", ("special_ops",), body_size=1)
    tally = properties.Tally()

    assert properties.check(recipe, [*passes, "select_implementations(device='CPU')"], tally)

    assert +tally.changes == tally.runs


@pytest.mark.parametrize("layout", layered.LAYOUTS)
def test_layers_give_the_fusions_work(layout):
    share = [*layered.LAYERS][layered.LAYOUTS.index(layout) :: len(layered.LAYOUTS)]
    recipe = models.Recipe(tuple((layer.__name__, 0) for layer in share), layout, ("any_length",))
    tally = properties.Tally()

    assert properties.check(recipe, [*properties.FREEZING, *properties.FUSIONS], tally)

    assert tally.changes["fuse_attention"] + tally.changes["merge_shapes"]


def test_a_declared_batch_of_one_is_fed_three_rows():
    model = models.build(models.Recipe((("rms_norm", 0),), "layers_graph_def", ("batch_of_one",)))

    (results,) = oracle.expectations(model, model.graph_def).values()

    assert [len(y) for (y,) in results] == [1, 1, 1, 3]


@pytest.mark.parametrize(
    ("statements", "traits", "pipeline"),
    [
        pytest.param(
            ["gelu", "layer_norm", "attention", "recurrent"],
            ("any_length", "stateful"),
            [*properties.FREEZING, *properties.FUSIONS],
            marks=needs_keras_3,
        ),
        (
            ["dilated_convolution", "tensor_array", "sparse_embeddings", "cudnn_rnn"],
            ("no_saver", "no_signature", "batch_of_one"),
            [
                *properties.FREEZING,
                *("fuse_dilated_convs", "lower_tensor_lists", "fuse_embeddings"),
                *(interface_edits.DECODE, *interface_edits.JOINS, interface_edits.TOP_K),
            ],
        ),
    ],
)
def test_exports_give_their_passes_work(statements, traits, pipeline):
    recipe = models.Recipe(tuple((name, 1) for name in statements), "export", traits)
    tally = properties.Tally()

    assert properties.check(recipe, pipeline, tally), tally.outcomes

    assert not tally.runs - tally.changes
