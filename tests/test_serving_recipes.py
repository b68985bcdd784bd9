"""Runs the commands of each section of docs/tf-serving.md, and checks what the section promises."""

import re

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.graphs import nodes_of
from tests.support.loaders import run_saved_model
from tests.support.recipes import run_section, sections_of
from tests.support.verifying import worker  # noqa: F401
from tools.make_recipe_models import write_models

SECTIONS = {title: text for title, text in sections_of("tf-serving.md").items() if "```sh" in text}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    write_models(folder)
    return folder


@pytest.mark.parametrize("title", SECTIONS)
def test_recipe(title, models, cli, monkeypatch):
    monkeypatch.chdir(models)
    getattr(Promises, re.sub(r"\W+", "_", title.lower()))(*run_section(SECTIONS[title], cli))


def answer(folder, **feeds):
    return run_saved_model(folder, [("serving_default", feeds)], "cc")[0]


def filled(colour):
    return np.broadcast_to(np.float32(colour), (1, 64, 64, 3))


class Promises:
    """One function for each section, which is given what each of its commands printed."""

    def from_an_export_to_a_server(before, _, after):
        assert "strip_xla" in before and after == "Target serving: no blockers.\n"
        assert answer("models/gelu/1", x=[[1, 2, 3, 4]])["output_0"].shape == (1, 3)

    def add_a_version(first, second):
        assert first.endswith("models/colours/1\n") and second.endswith("models/colours/2\n")

    def bring_a_vocabulary_along(before, *_):
        assert "bundle_assets" in before
        assert answer("bundled", words=[b"green", b"pink"])["ids"].tolist() == [1, -1]

    def send_imagenet_photos(_):
        colour = np.array([120, 115, 100])
        framed = np.pad(np.full((70, 70, 3), colour, np.uint8), [(5, 5), (25, 25), (0, 0)])
        result = answer("photos", image=[tf.io.encode_png(framed).numpy()])
        normalized = (colour / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        expected = answer("colours", image=filled(normalized))["scores"]
        np.testing.assert_allclose(result["scores"], expected, atol=1e-3)

    def batch_concurrent_requests(*_):
        assert nodes_of(gr.load("batched"), "BatchFunction")
        assert not nodes_of(gr.load("unbatched"), "BatchFunction")

    def load_newer_weights(*_):
        image = filled([0.2, 0.1, -0.1])
        expected = answer("colours", image=image * 2)["scores"]
        np.testing.assert_allclose(answer("retrained", pixels=image)["scores"], expected, atol=1e-4)
