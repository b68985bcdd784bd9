"""The real models in the folder that GRAPHREWRITE_CORPUS names."""

import base64
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.loaders import run_saved_model, session_config

FOLDER = Path(os.environ.get("GRAPHREWRITE_CORPUS") or "/nonexistent")
MANIFEST = FOLDER / "manifest.json"
ENTRIES = {e["name"]: e for e in json.loads(MANIFEST.read_text())} if MANIFEST.exists() else {}


def each(**wanted):
    """Parametrizes a test by `entry` over the manifest's entries that have the given fields."""
    entries = [e for e in ENTRIES.values() if all(e.get(k) == v for k, v in wanted.items())]
    return pytest.mark.parametrize("entry", entries, ids=[entry["name"] for entry in entries])


def named(name):
    if name not in ENTRIES:
        pytest.skip("GRAPHREWRITE_CORPUS is not set")
    return ENTRIES[name]


def path(entry):
    return FOLDER / "models" / entry["path"]


def load(entry, location=None):
    """The model with its interface; from `location`, a rewritten copy."""
    interface = {key: entry.get(key) or () for key in ("inputs", "outputs")}
    return gr.load(location or path(entry), **interface)


def calls(entry):
    """`{call: (fetches, feeds)}` by tensor name, to be run in order."""
    recorded = json.loads((FOLDER / "feeds" / f"{entry['name']}.json").read_text())
    return {
        key: (call["fetches"], {name: _array(feed) for name, feed in call["feeds"].items()})
        for key, call in recorded.items()
    }


def _array(feed):
    if isinstance(feed["b64"], list):
        array = np.array([base64.b64decode(item) for item in feed["b64"]], object)
    else:
        array = np.frombuffer(base64.b64decode(feed["b64"]), feed["dtype"])
    return array.reshape(feed["shape"])


def results(entry, location):
    """What the model at `location` answers to the recorded calls, in each Python loader."""
    recorded = calls(entry)
    config = session_config(soft_placement=entry["soft_placement"])
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        if entry["kind"] == "saved_model":
            meta = tf.compat.v1.saved_model.load(session, entry["tags"], str(location))
        elif entry["kind"] == "meta_graph":
            saver = tf.compat.v1.train.import_meta_graph(str(location))
            if saver is not None:  # A frozen model has nothing to restore.
                saver.restore(session, str(location).removesuffix(".meta"))
        else:
            tf.import_graph_def(gr.load(location).to_proto(), name="")
        found = {"session": [session.run(*call) for call in recorded.values()]}
    if entry.get("loads_in_tf2"):
        by_key = [
            (key, {name: feeds[info.name] for name, info in meta.signature_def[key].inputs.items()})
            for key, (_, feeds) in recorded.items()
        ]
        found["v2"] = run_saved_model(location, by_key, "v2", tags=entry["tags"])
    return found
