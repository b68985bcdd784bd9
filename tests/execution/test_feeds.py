import base64
import json

import numpy as np
import pytest
import tensorflow as tf

from graphrewrite.errors import UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.staging.interface import Entry, EntryTensor
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import wrap_tensor
from graphrewrite.runtime.worker.messages import TensorKey


def entry(signature, **inputs):
    ports = {
        key: EntryTensor(key, TensorKey(f"{signature}_{key}:0", key), *type_)
        for key, type_ in inputs.items()
    }
    return Entry(signature=signature, inputs=ports, outputs={})


ENTRIES = [
    entry("serving_default", x=(DType.FLOAT32, (None, 2)), text=(DType.STRING, (None,))),
    entry("count", x=(DType.INT32, (None,))),
]


def calls(feeds):
    assigned = assign(read_feeds(feeds), ENTRIES)
    return {
        name.split("'")[1]: [{key: value.tolist() for key, value in call.items()} for call in each]
        for name, each in assigned.items()
        if each
    }


def saved(tmp_path, document, encoding="utf-8"):
    path = tmp_path / "feeds.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document), encoding)
    return path


BINARY = {"b64": base64.b64encode(b"\xff\xfe\0").decode()}
EXPECTED = {"serving_default": [{"x": [[1, 2], [3, 4]], "text": ["é".encode(), b"\xff\xfe\0"]}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "request_",
    [
        {"instances": [{"x": [1, 2], "text": "é"}, {"x": [3, 4], "text": BINARY}]},
        {"inputs": {"x": [[1, 2], [3, 4]], "text": ["é", BINARY]}},
    ],
)
def test_predict_requests_in_rows_and_columns(tmp_path, request_, encoding):
    assert calls(saved(tmp_path, json.dumps(request_, ensure_ascii=False), encoding)) == EXPECTED


def test_a_list_of_requests_with_a_sole_unnamed_input(tmp_path):
    requests = [{"signature_name": "count", form: [1, 2]} for form in ("instances", "inputs")]
    assert calls(saved(tmp_path, requests)) == {"count": [{"x": [1, 2]}] * 2}


def test_npz_by_key_tensor_name_and_signature(tmp_path):
    arrays = {"serving_default_x": np.ones((1, 2)), "text": np.array(["a"]), "count/x": [7]}
    np.savez(tmp_path / "feeds.npz", **arrays)
    assert calls(tmp_path / "feeds.npz") == {
        "serving_default": [{"x": [[1, 1]], "text": [b"a"]}],
        "count": [{"x": [7]}],
    }


def test_arrays_go_to_the_signatures_that_they_fit():
    assert calls([{"x": [[0.5, 1]]}, {"count": {"x": np.arange(2)}}]) == {
        "serving_default": [{"x": [[0.5, 1]]}],
        "count": [{"x": [0, 1]}],
    }


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "neither an .npz file nor JSON"),
        ({"x": [1]}, 'either "instances" or "inputs"'),
        ({"instances": []}, "at least one instance"),
        ({"instances": [{"x": [1, 2]}, {"text": "a"}]}, "the same inputs"),
        ({"instances": [[1, 2]]}, "do not say which input"),
        ({"inputs": {"txt": ["a"]}}, "Did you mean 'text'"),
        ({"inputs": {"x": [1, 2]}}, r"shape \[2\], but the input is float32\[\?,2\]"),
        ({"inputs": {"x": [[1, 2], [3]]}}, "not a rectangular array of float32"),
        ({"inputs": {"x": [[1, None]]}}, "float32"),
        ({"inputs": {"text": [1]}}, "string"),
        ({"inputs": {"text": [{"b64": "?"}]}}, "not base64"),
        ({"signature_name": "count", "inputs": [1.5]}, "int32"),
        ({"signature_name": "count", "inputs": [2**40]}, "int32"),
        ({"signature_name": "cuont", "inputs": [1]}, "Did you mean 'count'"),
    ],
)
def test_bad_requests(tmp_path, document, message):
    with pytest.raises(UsageError, match=message):
        calls(saved(tmp_path, document))


def test_bad_files(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        calls(tmp_path / "missing.npz")
    np.savez(tmp_path / "pickled.npz", text=np.array([b"a"], object))
    with pytest.raises(UsageError, match="pickled objects"):
        calls(tmp_path / "pickled.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:60])
    with pytest.raises(UsageError, match="Cannot read the feeds"):
        calls(tmp_path / "cut.npz")


def example(**features):
    message = tf.train.Example()
    for key, values in features.items():
        feature = message.features.feature[key]
        (feature.bytes_list if key == "text" else feature.float_list).value.extend(values)
    return message.SerializeToString()


def tfrecord(tmp_path, records, compression=""):
    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression) as writer:
        for record in records:
            writer.write(record)
    return tmp_path / "data"


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_the_features_of_examples_feed_the_inputs_of_their_names(tmp_path, compression):
    records = [
        example(x=[1, 2], text=["é".encode()], label=[0]),
        example(x=[3, 4], text=[b"\xff\xfe\0"], label=[1]),
    ]
    assert calls(tfrecord(tmp_path, records, compression)) == EXPECTED


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((None,), [64, 6]), ((32,), [32, 32]), ((), [1] * 70), ((None, 1), [64, 6])],
)
def test_a_string_input_takes_examples_whole(tmp_path, shape, sizes):
    records = [example(age=[age]) for age in range(70)]
    parser = entry("parse", examples=(DType.STRING, shape))
    [batches] = assign(read_feeds(tfrecord(tmp_path, records)), [parser]).values()
    assert [batch["examples"].size for batch in batches] == sizes
    assert batches[1]["examples"].flat[0] == records[sizes[0]]


def test_a_warmup_file(tmp_path):
    log = warmup.predict_log("count", {"x": wrap_tensor(tf.make_tensor_proto([4, 5]))})
    assert calls(tfrecord(tmp_path, [log.SerializeToString()] * 2)) == {
        "count": [{"x": [4, 5]}] * 2
    }


def test_bad_records(tmp_path):
    with pytest.raises(UsageError, match=r"neither tf\.Examples nor Predict requests"):
        calls(tfrecord(tmp_path, [b"plain text"]))
    with pytest.raises(UsageError, match="not a rectangular array"):
        calls(tfrecord(tmp_path, [example(x=[1, 2]), example(x=[1])]))
    with pytest.raises(UsageError, match="name no input"):
        assign(read_feeds(tfrecord(tmp_path, [example(y=[1])])), ENTRIES[1:])
    path = tfrecord(tmp_path, [example(x=[1, 2])])
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UsageError, match="record 1 is cut short"):
        calls(path)
