import json

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.saved_model.warmup import inputs_of, parse_logs, signature_of
from graphrewrite.testing import assert_pass_contract
from tests.support.graphs import export, graph_def, placeholder, rewritten
from tests.support.loaders import run_saved_model
from tests.support.serving import WARMUP, warmup_records

v1 = tf.compat.v1


def requests(folder):
    found = [log.predict_log.request for log in parse_logs((folder / WARMUP).read_bytes())]
    return [(signature_of(r), {k: t.numpy() for k, t in inputs_of(r).items()}) for r in found]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """`serving_default` looks ids up and has an input with a default; `count` has state."""
    folder = tmp_path_factory.mktemp("warmup") / "in"
    with tf.Graph().as_default(), v1.Session() as session:
        ids = placeholder("ids", tf.int64, [None, 2])
        scale = v1.placeholder_with_default(7.0, [])
        y = tf.gather(v1.Variable(np.eye(3, dtype="float32")), ids) * scale
        total = tf.identity(v1.Variable(0).assign_add(1))
        session.run(v1.global_variables_initializer())
        define = v1.saved_model.predict_signature_def
        signatures = {
            "serving_default": define({"ids": ids, "scale": scale}, {"y": y}),
            "count": define({"scale": scale}, {"total": total}),
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


def test_generated_requests_run_and_leave_state_alone(source):
    result, report = rewritten(source, "add_warmup(batch_sizes=[1, 4])", "generated")
    calls = requests(result)
    assert [(key, feeds["ids"].shape, feeds["scale"]) for key, feeds in calls] == [
        ("serving_default", (1, 2), 7),
        ("serving_default", (4, 2), 7),
    ]
    assert len(run_saved_model(result, calls, "cc")) == 2
    assert "'count' is not warmed up: it changes the model's state" in str(report)


def test_tensorflow_serving_parses_given_feeds(source, tmp_path):
    apis = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")
    (tmp_path / "feeds").write_text(json.dumps({"inputs": {"ids": [[2, 0]], "scale": 0.5}}))
    step = gr.passes.AddWarmup(feeds=tmp_path / "feeds")
    gr.save(assert_pass_contract(source, [step], verify=False), tmp_path / "out")
    (record,) = warmup_records(tmp_path / "out")
    request = apis.PredictionLog.FromString(record).predict_log.request
    assert request.model_spec.signature_name == "serving_default"
    fed = {key: tf.make_ndarray(tensor) for key, tensor in request.inputs.items()}
    assert (fed["ids"].dtype, fed["ids"].tolist(), fed["scale"]) == (np.int64, [[2, 0]], 0.5)


def test_images_are_generated_for_a_decoder(tmp_path):
    source = export(tmp_path / "in", lambda x: x + 1, tf.TensorSpec([None, 4, 4, 3], name="x"))
    result, _ = rewritten(source, "decode_images(input='x'),add_warmup")
    (answer,) = run_saved_model(result, requests(result), "cc")
    assert answer["output_0"].shape == (1, 4, 4, 3)


def test_a_request_that_fails_is_refused(source):
    with pytest.raises(gr.ModelError, match=r"request fails.*not in \[0, 3\)"):
        gr.run(gr.load(source), "add_warmup(feeds={'ids': [[5, 5]]})")


def test_a_model_that_reads_files_is_not_run(tmp_path):
    source = export(
        tmp_path / "in", lambda x: tf.io.read_file(x), tf.TensorSpec([], tf.string, "x")
    )
    with pytest.raises(gr.UsageError, match="Give feeds for 'x'"):
        gr.run(gr.load(source), "add_warmup")
    result, report = rewritten(source, "add_warmup(feeds={'x': 'absent'})")
    assert "untested" in str(report)
    assert requests(result) == [("serving_default", {"x": b"absent"})]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signatures": ["cont"]}, "Did you mean 'count'"),
        ({"feeds": {"idz": [[0, 0]]}}, "unknown input"),
        ({"feeds": [{"ids": [[0, 0]]}] * 1001}, "at most 1,000"),
        ({"batch_sizes": [0]}, "positive"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(gr.UsageError, match=message):
        gr.run(gr.load(source), [gr.passes.AddWarmup(**options)])


def test_a_bare_graph_has_no_place_for_the_file():
    with pytest.raises(gr.UsageError, match="Only a SavedModel"):
        gr.rewrite(graph_def(lambda: placeholder("x") + 1), "add_warmup")
