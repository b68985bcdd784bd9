import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphrewrite as gr
from graphrewrite.ir.saved_model import warmup
from tests.support import corpus, verifying
from tests.support.examples import example, padded
from tests.support.graphs import export, graph_def, model_of, placeholder, rewritten
from tests.support.loaders import (
    LOADERS,
    assert_same_results,
    assert_same_values,
    run_graph,
    run_saved_model,
)
from tests.support.serving import write_warmup
from tests.support.versions import needs_keras_3

v1, io = tf.compat.v1, tf.io
DEFAULT = "serving_default"
BATCH = tf.TensorSpec([None], tf.string, name="x")
AGE = {"age": io.FixedLenFeature([], tf.float32, 30.0)}
SPARSE = {
    **AGE,
    "at": io.FixedLenFeature([2, 1], tf.int64),
    "tags": io.VarLenFeature(tf.string),
    "prices": io.VarLenFeature(tf.float32),
}
LISTS = {**SPARSE, "ids": io.RaggedFeature(tf.int64)}
ALL = {**LISTS, "steps": io.FixedLenSequenceFeature([], tf.int64, True, 7)}
RECORDS = [
    example(age=[4.0], at=[1, 2], tags=[b"", b"a"], ids=[-1, 3, 0], steps=[1, 2], prices=[0.0]),
    example(at=[3, 4], tags=[b"b"], steps=[5]),
]
COLUMNS = {
    "age": [4.0, 30.0],
    "at": [[[1], [2]], [[3], [4]]],
    "tags": padded([[b"", b"a"], [b"b"]], b"", extra=2),
    "ids": padded([[-1, 3, 0], []], -1, extra=1),
    "prices": padded([[0.0], []], np.nan, extra=1),
    "steps": [[1, 2], [5, 7]],
}


def parts(parsed):
    return {
        f"{name}_{index}": tf.identity(part)
        for name, tensor in parsed.items()
        for index, part in enumerate(tf.nest.flatten(tensor, expand_composites=True))
    }


def assert_answers_alike(source, result, records, columns, key=DEFAULT, given="x"):
    expected = run_saved_model(source, [(key, {given: records})])
    for loader in LOADERS:
        assert_same_values(expected, run_saved_model(result, [(key, columns)], loader), atol=1e-6)


def unparsed_graph(build, options=""):
    model = model_of(build, inputs=["x"], outputs=["y"])
    gr.run(model, f"unparse_examples({options})")
    return model


def test_every_kind_of_feature_there_and_back(tmp_path):
    parse = tf.function(lambda x: parts(io.parse_example(x, ALL)), autograph=False)
    source = export(tmp_path / "export", lambda x: {**parse(x), "count": tf.size(x)}, BATCH)
    result, report = rewritten(source, "unparse_examples")
    assert "'' in tags" in " ".join(report.passes[0].warnings)
    assert_answers_alike(source, result, RECORDS, COLUMNS)
    no_lists = {name: np.asarray(column)[1:] for name, column in COLUMNS.items()}
    no_lists |= {"steps": [[5]], "ids": np.zeros([1, 0])}
    assert_answers_alike(source, result, RECORDS[1:], no_lists)

    ends_in_padding = example(at=[0, 0], tags=[b"a", b""], ids=[-1], prices=[np.nan])
    calls = [(DEFAULT, {"x": records}) for records in ([*RECORDS, ends_in_padding], [])]
    assert_same_results(source, rewritten(result, "parse_examples(input='x')", "back")[0], calls)
    served, _ = rewritten(result, "serve", "served")
    back, _ = rewritten(served, "parse_examples(input='x')", "served_back")
    assert_same_results(source, back, [(DEFAULT, {"x": RECORDS})], loaders=["session"])


def parser_v1(x):
    indices, values, shapes, dense = tf.raw_ops.ParseExample(
        serialized=x,
        names=[],
        sparse_keys=["tags"],
        dense_keys=["age"],
        dense_defaults=[30.0],
        sparse_types=[tf.string],
        dense_shapes=[[]],
    )
    return {"tags": (indices, values, shapes), "age": dense}


def single_parser_v1(x):
    indices, values, shapes, dense = tf.raw_ops.ParseSingleExample(
        serialized=x,
        num_sparse=1,
        sparse_keys=["tags"],
        dense_keys=["age"],
        dense_defaults=[30.0],
        sparse_types=[tf.string],
        dense_shapes=[[]],
    )
    return {"tags": (indices, values, shapes), "age": dense}


@pytest.mark.parametrize(
    ("shape", "parse"),
    [
        (None, parser_v1),
        ([], single_parser_v1),
        ([], lambda x: io.parse_single_example(x, ALL)),
        ([], lambda x: io.parse_example(x[None], LISTS)),
        ([1], lambda x: io.parse_single_example(tf.reshape(x, []), ALL)),
        ([None, 1], lambda x: io.parse_example(tf.squeeze(x, 1), ALL)),
        ([None], lambda x: io.parse_example(x[::-1], LISTS)),
        ([None], lambda x: io.parse_single_example(x[1], LISTS)),
    ],
)
def test_each_parser_and_shape_of_the_examples(shape, parse):
    outputs = []

    def build():
        outputs.extend(t.name for t in parts(parse(placeholder("x", tf.string, shape))).values())

    original = graph_def(build)
    model = gr.from_proto(original, inputs=["x"], outputs=outputs)
    gr.run(model, "unparse_examples(input='x')")
    rows = {"[]": 0, "[1]": slice(1)}.get(str(shape), slice(None))
    records = np.array(RECORDS, object)[rows]
    feeds = {"x:0": records[:, None] if shape == [None, 1] else records}
    expected = run_graph(original, outputs, feeds)
    columns = {v.name: np.asarray(COLUMNS[v.node.name])[rows] for v in model.inputs}
    assert_same_values(expected, run_graph(model.to_proto(), outputs, columns))
    gr.run(model, "parse_examples(input='x')")
    assert_same_values(expected, run_graph(model.to_proto(), outputs, {"x:0": records}))


def test_several_parsers_in_a_conditional_and_under_map_fn(tmp_path):
    def one(record):
        parsed = io.parse_single_example(record, SPARSE)
        return parsed["age"] + tf.cast(tf.size(parsed["tags"].values), tf.float32)

    def score(x, flag):
        ages = lambda: io.parse_example(x, {"age": io.FixedLenFeature([1], tf.float32, [30.0])})  # noqa: E731
        chosen = tf.cond(flag, lambda: ages()["age"][:, 0], lambda: tf.zeros(tf.shape(x)))
        return chosen + tf.map_fn(one, x, fn_output_signature=tf.float32)

    source = export(tmp_path / "export", score, BATCH, tf.TensorSpec([], tf.bool, "flag"))
    result, _ = rewritten(source, "unparse_examples")
    columns = {name: COLUMNS[name] for name in SPARSE}
    for loader in LOADERS:
        calls = [(DEFAULT, {**columns, "flag": flag}) for flag in (True, False)]
        answers = run_saved_model(result, calls, loader)
        assert [each["output_0"].tolist() for each in answers] == [[10, 61], [6, 31]]


def test_a_tf1_map_fn_once_its_loop_is_raised():
    def one(record):
        parsed = io.parse_single_example(record, SPARSE)
        return parsed["at"][1, 0] * 10 + parsed["tags"].dense_shape[0]

    def build():
        return tf.map_fn(one, placeholder("x", tf.string, [None]), fn_output_signature=tf.int64)

    model = verifying.graph(build, tf1_control_flow=True)
    with pytest.raises(gr.UsageError, match="run raise_tf1_loops"):
        gr.run(model, "unparse_examples")
    gr.run(model, "raise_tf1_loops,unparse_examples")
    columns = {f"{name}:0": COLUMNS[name] for name in SPARSE}
    assert run_graph(model.to_proto(), "y:0", columns).tolist() == [22, 41]


@pytest.mark.parametrize("library", [pytest.param(keras, marks=needs_keras_3), tf_keras])
def test_a_keras_endpoint(library, tmp_path):
    network = library.Sequential([library.Input((1,)), library.layers.Dense(2, "swish")])
    archive = library.export.ExportArchive()
    archive.track(network)
    features = {**AGE, "at": SPARSE["at"]}

    def serve(x):
        parsed = io.parse_example(x, features)
        return network(parsed["age"][:, None] + tf.cast(parsed["at"][:, 0], tf.float32))

    archive.add_endpoint("serve", serve, [BATCH])
    archive.write_out(str(source := tmp_path / "export"))
    result, _ = rewritten(source, "unparse_examples")
    columns = {"age": np.float32(COLUMNS["age"]), "at": np.int64(COLUMNS["at"])}
    assert_answers_alike(source, result, RECORDS, columns)
    loaded = tf.saved_model.load(str(result))
    np.testing.assert_allclose(loaded.serve(columns), serve(RECORDS), 1e-5)
    back, _ = rewritten(result, "parse_examples(input='x')", "back")
    assert_same_results(source, back, [(DEFAULT, {"x": RECORDS})])
    loaded = tf.saved_model.load(str(back))
    np.testing.assert_allclose(loaded.serve(RECORDS), serve(RECORDS), 1e-5)


def test_tf1_signatures_that_share_the_input_and_their_warm_up(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = placeholder("x", tf.string, [None]), v1.Variable(2.0, use_resource=False)
        older = io.parse_example(x, AGE)["age"][:, None] * weight
        tags = tf.sparse.to_dense(io.parse_example(x, {"tags": SPARSE["tags"]})["tags"])
        session.run(weight.initializer)
        signatures = {
            DEFAULT: v1.saved_model.regression_signature_def(x, older),
            "tags": v1.saved_model.predict_signature_def({"examples": x}, {"y": tags}),
        }
        builder = v1.saved_model.Builder(str(source := tmp_path / "export"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    regress = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2").PredictionLog()
    listed = regress.regress_log.request.input.example_list_with_context
    listed.context.ParseFromString(example(age=[9.0]))
    for record in RECORDS:
        listed.examples.add().ParseFromString(record)
    predict = warmup.predict_log("tags", {"examples": gr.Tensor(np.array(RECORDS, object))})
    write_warmup(source, [regress, predict])

    result, _ = rewritten(source, "unparse_examples(input='examples')")
    assert_answers_alike(source, result, RECORDS, {"age": COLUMNS["age"]}, given="inputs")
    assert_answers_alike(source, result, RECORDS, {"tags": COLUMNS["tags"]}, "tags", "examples")
    logs = warmup.parse_logs((result / warmup.WARMUP_FILE).read_bytes())
    fed = [warmup.inputs_of(log.predict_log.request) for log in logs]
    assert [{key: t.numpy().tolist() for key, t in each.items()} for each in fed] == [
        {"age": [4, 9]},
        {"tags": [[b"", b"a"], [b"b", b""]]},
    ]


def ids():
    parsed = io.parse_example(placeholder("x", tf.string, [None]), {"ids": LISTS["ids"]})
    tf.identity(parsed["ids"].values, name="y")


@pytest.mark.parametrize(("padding", "kept"), [(0, [0, -1]), (None, [0, -1, 0]), (-1, [0, -1, 0])])
def test_the_padding_can_be_named(padding, kept):
    model = unparsed_graph(ids, f"padding={{'ids': {padding}}}")
    assert run_graph(model.to_proto(), "y:0", {"ids:0": [[0, -1, 0]]}).tolist() == kept


def test_lists_come_back_after_grappler_has_inverted_the_test_for_padding():
    model = unparsed_graph(ids)
    gr.run(model, "grappler")
    assert any(model.graph.find("NotEqual"))
    gr.run(model, "parse_examples(input='x')")
    records = [example(ids=[-1, 2]), example(ids=[3])]
    assert run_graph(model.to_proto(), "y:0", {"x:0": records}).tolist() == [-1, 2, 3]


def test_names_that_a_loader_cannot_take(tmp_path):
    features = dict.fromkeys(["class", "image/height", "x"], io.FixedLenFeature([], tf.int64))
    digits = lambda x: tf.stack([*map(io.parse_example(x, features).get, features)], 1)  # noqa: E731
    result, report = rewritten(export(tmp_path / "export", digits, BATCH), "unparse_examples")
    assert "The feature 'class' is the input 'class_'." in report.passes[0].warnings
    given = {"class_": [1], "image/height": [2], "x": [3]}
    function = tf.saved_model.load(str(result)).signatures[DEFAULT]
    answer = function(**{key: tf.constant(v, tf.int64) for key, v in given.items()})
    assert answer["output_0"].numpy().tolist() == [[1, 2, 3]]
    assert run_saved_model(result, [(DEFAULT, given)])[0]["output_0"].tolist() == [[1, 2, 3]]


def age(x, **changes):
    return io.parse_example(x, AGE | changes)["age"]


@pytest.mark.parametrize(
    ("compute", "options", "message"),
    [
        (tf.strings.length, "", "No input reaches a parser.*StringLength"),
        (age, "input='z'", "There is no input 'z'"),
        (age, "padding={'age': 0}", "'age', which is no sparse or ragged feature"),
        (lambda x: age(x, **LISTS), "padding={'ids': 0.5}", "int64, so its padding cannot be 0.5"),
        (lambda x: age(x, **LISTS), "padding={'tags': 0}", "string, so its padding cannot be 0"),
        (lambda x: tf.cast(tf.strings.length(x), tf.float32) + age(x), "", "reads its bytes"),
        (lambda x: age(x) + age(x, age=SPARSE["prices"]).values, "", "No one input can stand"),
        (lambda x: age(x[1:], **ALL), "", "pads 'steps' for only some"),
        (lambda x: io.parse_sequence_example(x, AGE)[0]["age"], "", "tf.SequenceExamples"),
    ],
)
def test_refusals(compute, options, message):
    with pytest.raises(gr.UsageError, match=message):
        unparsed_graph(
            lambda: tf.identity(compute(placeholder("x", tf.string, [None])), "y"), options
        )


def test_inspect_shows_the_features_before_and_after():
    model = model_of(lambda: tf.identity(age(placeholder("x", tf.string, [None]), **ALL), "y"))
    text = " ".join(str(gr.inspect(model)).split())
    assert "in the tf.Examples of 'x' age float32[] default 30.0 at int64[2,1] required" in text
    assert "steps int64[?] list, padded with 7 tags string[?] list" in text
    gr.run(model, "unparse_examples")
    result = gr.inspect(model)
    assert "prices float32[?] list, padded with NaN" in " ".join(str(result).split())
    features = json.loads(json.dumps(result.to_dict(), allow_nan=False))["features"]
    assert [each["default"] for each in features if each["name"] == "age"] == [[30]]


@pytest.mark.parametrize("name", ["tfx-taxi-estimator", "tfx-taxi-keras"])
def test_a_real_model_there_and_back(name, tmp_path):
    entry = corpus.named(name)
    model = corpus.load(entry)
    key = "predict" if "predict" in model.signatures else DEFAULT
    _, feeds = corpus.calls(entry)[key]
    (records,) = feeds.values()
    gr.run(model, "unparse_examples")
    gr.save(model, tmp_path / "named")
    stored = [tf.train.Example.FromString(record).features.feature for record in records]
    columns = {}
    for feature, tensor in model.signatures[key].inputs.items():
        field, padding = {
            gr.DType.STRING: ("bytes_list", b""),
            gr.DType.INT64: ("int64_list", -1),
            gr.DType.FLOAT32: ("float_list", np.nan),
        }[tensor.dtype]
        rows = [list(getattr(each[feature], field).value) for each in stored]
        columns[feature] = padded(rows, padding, extra=tensor.shape.dims[1] is None)
    assert_answers_alike(corpus.path(entry), tmp_path / "named", records, columns, key, "examples")
    back, _ = rewritten(tmp_path / "named", "parse_examples(input='examples')")
    assert gr.load(back).signatures[key].inputs["examples"].values[0].name in feeds
    assert_same_results(corpus.path(entry), back, [(key, {"examples": records})])
