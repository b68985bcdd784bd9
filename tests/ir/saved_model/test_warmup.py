"""The warm-up file through edits. TensorFlow Serving's own messages write and judge it."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import graphrewrite as gr
from graphrewrite.ir.saved_model.warmup import check_warmup
from tests.support.graphs import export, rewritten
from tests.support.interface_models import FEEDS, A, B, export_tf1
from tests.support.loaders import run_saved_model
from tests.support.serving import WARMUP, warmup_records, write_warmup

apis = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")


def predict(signature, inputs, outputs=()):
    log = apis.PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name, request.model_spec.version.value = signature, 3
    request.output_filter.extend(outputs)
    for key, value in inputs.items():
        request.inputs[key].CopyFrom(tf.make_tensor_proto(value))
    return log


def record(text):
    return text_format.Parse(text, apis.PredictionLog())


def with_input(content, *shape):
    log = predict("other", {})
    tensor = text_format.Parse(f"dtype: DT_FLOAT {content}", log.predict_log.request.inputs["c"])
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)
    return log


def tasks(*texts):
    listed = " ".join(f"tasks {{{text}}}" for text in texts)
    examples = "input {example_list {examples {}}}"
    return record(f"multi_inference_log {{request {{{listed} {examples}}}}}")


def logs(folder):
    return [apis.PredictionLog.FromString(record) for record in warmup_records(folder)]


REGRESS = "method_name: 'tensorflow/serving/regress'"
MAIN, OTHER = predict("", FEEDS, ["y"]), predict("other", {"c": A})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export_tf1(tmp_path_factory.mktemp("warmup") / "in")


@pytest.fixture
def source(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "in")
    write_warmup(folder, [MAIN, OTHER])
    return folder


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("serve", [MAIN, OTHER]),
        (
            "rename_inputs(mapping={'a': 'b', 'b': 'a'}),rename_outputs(mapping={'y': 'score'})",
            [predict("", {"b": A, "a": B, "flag": True}, ["score"]), OTHER],
        ),
        (
            "rename_signatures(mapping={'serving_default': 'other', 'other': 'serving_default'})",
            [predict("other", FEEDS, ["y"]), predict("serving_default", {"c": A})],
        ),
        ("bind_inputs(values={'flag': True})", [predict("", {"a": A, "b": B}, ["y"]), OTHER]),
    ],
)
def test_requests_follow_an_edit(source, passes, expected):
    result, report = rewritten(source, passes)
    assert logs(result) == expected
    assert "warm-up" not in str(report)
    calls = [
        (r.model_spec.signature_name or "serving_default", r.inputs)
        for r in (log.predict_log.request for log in expected)
    ]
    calls = [(key, {k: tf.make_ndarray(t) for k, t in fed.items()}) for key, fed in calls]
    assert len(run_saved_model(result, calls, "cc")) == 2


def test_requests_follow_an_outside_authors_pass(source):
    @dataclasses.dataclass(frozen=True)
    class Move(gr.ModelPass):
        def run(self, model, ctx):
            old = model.signatures["other"]
            model.set_signature("moved", inputs={"d": old.inputs["c"]}, outputs=old.outputs)
            model.remove_signature("other")

    assert logs(rewritten(source, [Move()])[0]) == [MAIN, predict("moved", {"d": A})]


def test_requests_follow_an_edit_outside_any_pass(source, tmp_path):
    model = gr.load(source)
    old = model.signatures["other"]
    model.set_signature("other", inputs={"d": old.inputs["c"]}, outputs=old.outputs)
    gr.save(model, tmp_path / "out")
    assert logs(tmp_path / "out") == [MAIN, predict("other", {"d": A})]


def test_the_check_command_exits_with_1(source, cli):
    assert cli("check", source)[0] == 0
    write_warmup(source, [predict("gone", {})])
    status, out, _ = cli("check", source)
    assert status == 1 and "warm-up" in out


def test_what_cannot_follow_is_dropped(source):
    result, report = rewritten(source, "keep_signatures(names=['other'])")
    assert logs(result) == [OTHER]
    assert "loses 1 of its 2 requests" in str(report)
    result, report = rewritten(result, "set_input_shapes(shapes={'c': [5, 4]})", "narrow")
    assert not (result / WARMUP).exists()
    assert "is dropped" in str(report) and "takes float32[5,4], not float32[2,4]" in str(report)


@pytest.mark.parametrize(
    "passes",
    ["append(model='{head}')", "bind_inputs(values={{'size': 3}})", "add_top_k(output='y', k=4)"],
)
def test_a_request_that_fits_but_now_fails_is_dropped(passes, tmp_path):
    def first(x, size):
        return {"y": x + tf.reduce_sum(tf.ones([5 - size]) * tf.ones([5 - tf.size(x)]))}

    def head(x):
        return {"y": tf.gather(x, 3)}

    vector = tf.TensorSpec([None], name="x")
    source = export(tmp_path / "in", first, vector, tf.TensorSpec([], tf.int32, "size"))
    short, long = (predict("", {"x": np.ones(n, "f"), "size": n}) for n in (1, 4))
    write_warmup(source, [short, long])
    result, report = rewritten(source, passes.format(head=export(tmp_path / "head", head, vector)))
    assert [len(tf.make_ndarray(log.predict_log.request.inputs["x"])) for log in logs(result)] == [
        4
    ]
    assert "loses 1 of its 2 requests, since a request now fails" in str(report)


def test_classify_requests(tmp_path):
    def classify(inputs):
        features = {"a": tf.io.FixedLenFeature([2], tf.float32)}
        return {"scores": tf.io.parse_example(inputs, features)["a"]}

    source = export(tmp_path / "in", classify, tf.TensorSpec([None], tf.string, "inputs"))
    log, session_run = apis.PredictionLog(), apis.PredictionLog()
    log.classify_log.request.input.example_list.examples.add()
    session_run.session_run_log.request.fetch.append("y:0")
    write_warmup(source, [log, session_run])
    result, _ = rewritten(source, "rename_signatures(mapping={'serving_default': 'c'})")
    log.classify_log.request.model_spec.signature_name = "c"
    assert logs(result) == [log, session_run]
    result, report = rewritten(result, "rename_inputs(mapping={'inputs': 'examples'})", "broken")
    assert logs(result) == [session_run]
    assert "the keys that the Classify call of TensorFlow Serving needs" in str(report)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([predict("gone", {})], "no signature 'gone'"),
        ([predict("other", {})], "does not feed the input 'c'"),
        ([predict("other", {"c": A, "d": A})], "no input 'd'"),
        ([predict("other", {"c": np.int32(A)})], "not int32[2,4]"),
        ([predict("other", {"c": A}, ["y"])], "no output 'y'"),
        ([OTHER] * 1001, "at most 1,000"),
        ([predict("", FEEDS, ["y", "y"])], "the output 'y' twice"),
        ([with_input("tensor_content: 'abcd'", 2, 4)], "bytes for 'c' do not fit its shape"),
        ([with_input("", -1, 4)], "no definite shape"),
        ([record("session_run_log {}")], "it is a session_run_log"),
        ([record("predict_streamed_log {}")], "it is a predict_streamed_log"),
        ([record("regress_log {}")], "a regress_log has no examples"),
        ([tasks("method_name: 'tensorflow/serving/predict'")], "neither Classify nor Regress"),
        ([tasks(REGRESS)], "do not name one model"),
        ([tasks(*[f"{REGRESS} model_spec {{name: 'm'}}"] * 2)], "the same signature"),
    ],
)
def test_the_check_names_what_does_not_fit(source, stored, message):
    assert not list(check_warmup(gr.load(source)))
    write_warmup(source, stored)
    (problem,) = check_warmup(gr.load(source))
    assert problem.severity == "error" and message in problem.message


def test_what_the_server_accepts_is_no_error(source):
    write_warmup(source, [record(""), with_input("float_val: 1", 2, 4)])
    assert not list(check_warmup(gr.load(source)))
    fixed, _ = rewritten(source, "set_input_shapes(shapes={'c': [1, 4]})")
    write_warmup(fixed, [OTHER])
    assert [problem.severity for problem in check_warmup(gr.load(fixed))] == ["warning"]


def test_a_damaged_file_is_reported_and_left_alone(source):
    (source / WARMUP).write_bytes(damaged := (source / WARMUP).read_bytes()[:-3])
    result, _ = rewritten(source, "rename_inputs(mapping={'c': 'd'})")
    assert (result / WARMUP).read_bytes() == damaged
    assert "record 2 is cut short" in next(check_warmup(gr.load(result))).message
