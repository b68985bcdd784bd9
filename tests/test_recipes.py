"""Runs the commands of each section of docs/recipes.md, and checks what the section promises."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.examples import example
from tests.support.graphs import nodes_of
from tests.support.loaders import PYTHON_LOADERS, assert_same_values, run_graph, run_saved_model
from tests.support.recipes import run_section, sections_of
from tests.support.serving import warmup_records
from tools.make_recipe_models import HEAD, HIDDEN, Accelerated, write_models

SECTIONS = sections_of("recipes.md")

X = np.linspace(-2, 2, 32, dtype="float32").reshape(8, 4)
FEATURES = np.maximum(X @ HIDDEN, 0)
LOGITS = FEATURES @ HEAD
SCORES = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    write_models(folder)
    return folder


@pytest.mark.parametrize("title", SECTIONS)
def test_recipe(title, models, cli, monkeypatch):
    if "--target=onnx" in SECTIONS[title]:
        pytest.importorskip("tf2onnx")
    monkeypatch.chdir(models)
    printed = run_section(SECTIONS[title], cli)
    getattr(Promises, re.sub(r"\W+", "_", title.lower()))(*printed)


def block(title, language):
    (text,) = (text for each, text in SECTIONS.items() if each.startswith(title))
    return re.search(rf"```{language}\n(.*?)```", text, re.S)[1]


def answers(folder, key, feeds, expected, **settings):
    for loader in PYTHON_LOADERS:
        (actual,) = run_saved_model(folder, [(key, feeds)], loader, **settings)
        assert_same_values(expected, actual, rtol=1e-5, atol=1e-5, where=loader)


def computes(file, fetch, feeds, expected):
    assert_same_values(expected, run_graph(gr.load(file).to_proto(), fetch, feeds), atol=1e-5)


def gelu():
    return Accelerated().gelu.python_function(X @ HIDDEN).numpy()


def nodes(path):
    return [node for graph in gr.load(path).graphs for node in graph]


def colour_scores(folder):
    image = np.broadcast_to(np.float32([0.2, 0.5, -1]), (1, 64, 64, 3))
    return run_saved_model(folder, [("serving_default", {"image": image})])[0]["scores"]


class Promises:
    """One function for each section, which is given what each of its commands printed."""

    def keep_one_signature_and_make_it_the_default(_):
        assert list(gr.load("one_signature").signatures) == ["serving_default"]
        answers("one_signature", "serving_default", {"x": X}, {"output_0": FEATURES})

    def rename_inputs_and_outputs(*_):
        answers("renamed", "predict", {"measurements": X, "training": False}, {"scores": SCORES})
        computes("renamed.pb", "scores:0", {"measurements:0": X}, SCORES)

    def fix_a_training_flag(_):
        model = gr.load("inference")
        served = model.functions.reachable([model.graph])
        assert not any(node for graph in served for node in graph.find("RandomUniform"))
        answers("inference", "predict", {"x": X}, {"output_0": SCORES})

    def free_or_pin_the_batch_size(*_):
        answers("any_batch", "predict", {"x": X[:3]}, {"output_0": SCORES[:3]})
        answers("any_rows", "embed", {"x": X[:3]}, {"output_0": FEATURES[:3]})
        assert gr.load("batch_of_one.pb").inputs[0].shape.dims == (1, 4)

    def get_an_inner_tensor_as_an_output(found, _):
        assert "hidden/Relu" in found
        expected = {"output_0": SCORES, "features": FEATURES}
        answers("with_features", "predict", {"x": X, "training": False}, expected)

    def cut_out_a_part(*_):
        assert [value.name for value in gr.load("body.pb").outputs] == ["hidden/Relu:0"]
        feeds = {"hidden_Relu": FEATURES, "training": False}
        answers("head", "serving_default", feeds, {"head_logits": LOGITS})

    def join_models(*_):
        raw = np.broadcast_to(np.float32([[[[255, 0, 0]]], [[[99, 99, 99]]]]), (2, 64, 64, 3))
        answers("joined", "serving_default", {"raw": raw}, {"is_sure": np.array([True, False])})

    def take_image_files_and_return_labels(_):
        orange = tf.io.encode_jpeg(np.full((30, 50, 3), [255, 128, 0], np.uint8)).numpy()
        (result,) = run_saved_model("labeller", [("serving_default", {"image": [orange]})], "cc")
        assert result["top_labels"].tolist() == [[b"red", b"green"]]

    def take_named_features_in_place_of_tf_examples(inspected, _):
        assert re.search(r"riders +int64\[\] +default 1\n +tolls +int64\[\?\] +list", inspected)
        rows = json.loads(block("Take named features", "json"))["instances"]
        feeds = {key: [row[key] for row in rows] for key in rows[0]}
        answers("named", "serving_default", feeds, {"fare": np.float32([13, 27])})

    def take_tf_examples_in_place_of_named_inputs(*_):
        trips = {"examples": [example(miles=[2.0], tolls=[3, -1]), example(miles=[8.0])]}
        answers("and_back", "serving_default", trips, {"fare": np.float32([8, 21])})
        feeds = {"examples": [example(x=row) for row in X.tolist()], "training": False}
        answers("from_examples", "predict", feeds, {"output_0": SCORES})

    def let_each_client_hold_the_state(_):
        exec(block("Let each client", "python"), client := {})
        assert client["state"]["average"].numpy().tolist() == [[7, 7]]
        assert client["answer"]["deviation"].numpy().tolist() == [[-3, -6]]

    def warm_a_model_up_in_tensorflow_serving(*_):
        assert [b"pixels" in record for record in warmup_records(Path("warm_renamed"))] == [
            True
        ] * 2

    def make_a_model_a_quarter_of_the_size(_):
        small, whole = (
            sum(f.stat().st_size for f in Path(p).rglob("*.*")) for p in ("small", "colours")
        )
        assert small < 0.3 * whole
        assert_same_values(colour_scores("colours"), colour_scores("small"), atol=1e-3)

    def compute_in_16_bits_or_in_float32_again(*_):
        for path, dtype in (("half", gr.DType.FLOAT16), ("full", gr.DType.FLOAT32)):
            assert {node.attrs["T"] for node in nodes_of(gr.load(path), "MatMul")} == {dtype}
            assert_same_values(colour_scores("colours"), colour_scores(path), atol=0.01)

    def run_a_gpu_model_on_a_cpu_host(*_):
        assert not any(node.device for node in nodes("anywhere"))
        answers("anywhere", "serving_default", {"x": X}, {"output_0": gelu()}, soft_placement=False)

    def move_a_model_to_other_devices(*_):
        for path in ("remapped", "placed.pb"):
            assert {n.device for n in nodes_of(gr.load(path), "MatMul")} == {"/device:CPU:1"}

    def do_without_xla(_):
        assert any(node.attrs.get("_XlaMustCompile") for node in nodes("accelerated"))
        assert not any(node.attrs.get("_XlaMustCompile") for node in nodes("no_xla"))

    def remove_assertions_and_numeric_checks(_):
        (result,) = run_saved_model("unchecked", [("embed", {"x": X + np.inf})])
        assert not np.isfinite(result["output_0"]).all()

    def suit_an_older_runtime_or_a_foreign_parser(*_):
        def spelled_out(path):
            return {"transpose_a" in n.attrs.stored() for n in nodes_of(gr.load(path), "MatMul")}

        assert spelled_out("frozen.pb") == spelled_out("for_parser") == {True}
        assert spelled_out("classifier") == spelled_out("for_old_runtime.pb") == {False}

    def get_a_model_through_a_converter(checked, converted):
        assert "Erfc" in checked and "The models are equal." in converted

    def make_a_frozen_graph(printed):
        model = gr.load("accelerated.pb")
        (x,), (y,) = model.inputs, model.outputs
        assert x.name in printed and y.name in printed
        computes("accelerated.pb", y.name, {x.name: X}, gelu())
