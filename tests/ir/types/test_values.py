"""Devices, tensors and attributes, judged by TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.ir.types.devices import Device, parse_device
from graphrewrite.ir.types.tensors import wrap_tensor
from graphrewrite.runtime import schema
from tests.support.graphs import model_of, placeholder
from tests.support.loaders import run_graph


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("", Device()),
        ("/", Device()),
        ("/cpu:0", Device(type="CPU", index=0)),
        ("/device:CPU", Device(type="CPU")),
        ("/device:cpu:0", Device(type="cpu", index=0)),
        ("/device:*", Device()),
        ("/task:*/job:w", Device(job="w")),
        ("/cpu:0/gpu:1", Device(type="GPU", index=1)),
        ("/gpu:1/device:CPU", Device(type="CPU")),
        ("/job:a/replica:1/task:02/device:TPU:3", Device("a", 1, 2, "TPU", 3)),
    ],
)
def test_device_names_parse_and_print_back(name, device):
    assert parse_device(name) == device
    assert parse_device(str(device)) == device


@pytest.mark.parametrize(
    "name", ["CPU:0", "device:CPU:0", "/Cpu:0", "/cpu", "/tpu:0", "/job:w/", "/job:a-b", "/task:-1"]
)
def test_names_that_the_runtime_rejects_do_not_parse(name):
    assert parse_device(name) is None


DTYPES = "float16 bfloat16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool"


@pytest.mark.parametrize("name", [*DTYPES.split(), "complex64", "complex128", "qint8"])
@pytest.mark.parametrize("values", [3, [1, 0, 2], []])
def test_tensors_agree_with_tensorflow_both_ways(name, values):
    array = np.array(values).astype(tf.as_dtype(name).as_numpy_dtype)
    theirs = tf.make_tensor_proto(array, dtype=name)
    decoded = wrap_tensor(theirs).numpy()
    assert (decoded.dtype, decoded.shape) == (array.dtype, array.shape)
    assert decoded.tobytes() == array.tobytes()
    assert tf.make_ndarray(gr.Tensor(array)._proto).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dtype": 1, "float_val": [1, 2]}, [1, 2, 2]),
        ({"dtype": 1}, [0, 0, 0]),
        ({"dtype": 3, "int_val": [1, 2, 3, 4]}, [1, 2, 3]),
        ({"dtype": 7, "string_val": [b"a\0"]}, [b"a\0"] * 3),
        ({"dtype": 7}, [b""] * 3),
        ({"dtype": 7, "tensor_content": b"\x01\x00\x02abc"}, [b"a", b"", b"bc"]),
    ],
)
def test_compact_encodings(fields, expected):
    proto = schema.TensorProto(tensor_shape={"dim": [{"size": 3}]}, **fields)
    assert wrap_tensor(proto).numpy().tolist() == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": 1, "float_val": [1], "tensor_shape": {"dim": [{"size": 2**38}]}},
        {"dtype": 1, "tensor_content": b"abc"},
        {"dtype": 1, "tensor_shape": {"dim": [{"size": -1}]}},
        {"dtype": 7, "tensor_content": b"\xff", "tensor_shape": {"dim": [{"size": 2**40}]}},
    ],
)
def test_absurd_constants_are_refused(fields):
    with pytest.raises(gr.EditError, match="cannot be decoded"):
        wrap_tensor(schema.TensorProto(**fields)).numpy()


def test_attrs_fill_in_defaults_and_reading_inserts_nothing():
    message = model_of(
        lambda: tf.matmul(*[placeholder("x", shape=[2, 2])] * 2, name="y")
    ).to_proto()
    del message.node[1].attr["transpose_a"]
    model = gr.from_proto(message)
    attrs = model.graph["y"].attrs
    assert attrs["transpose_a"] is False
    assert attrs["T"] is gr.DType.FLOAT32
    assert attrs.get("missing") is None
    assert "transpose_a" in attrs and "transpose_a" not in attrs.stored()
    assert model.to_proto() == message


@pytest.mark.parametrize(
    "value",
    [True, 3, 0.5, "text", "\udcff", gr.DType.INT8, gr.Shape([None, 2]), gr.Shape(), [1, 2], []],
)
def test_attrs_come_back_as_they_were_set(value):
    model = model_of(lambda: placeholder("x"))
    model.graph["x"].attrs["_note"] = value
    assert gr.from_proto(model.to_proto()).graph["x"].attrs["_note"] == value


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transpose_a", "yes", "does not suit"),
        ("transpose_A", True, "no attribute 'transpose_A'. Did you mean .*'transpose_a'"),
        ("T", gr.DType.INT32, "must be int32"),
        ("_class", ["loc:@x"], "colocated_with"),
        ("_f", gr.FunctionRef("absent"), "no function"),
    ],
)
def test_wrong_attrs_are_refused(name, value, message):
    model = model_of(lambda: tf.matmul(*[placeholder("x", shape=[2, 2])] * 2, name="y"))
    before = model.to_proto()
    with pytest.raises(gr.EditError, match=message):
        model.graph["y"].attrs[name] = value
    assert model.to_proto() == before


def test_a_damaged_attr_is_an_error_of_ours_but_still_prints():
    message = model_of(lambda: placeholder("x")).to_proto()
    message.node[0].attr["shape"].i = 3
    del message.node[0].attr["dtype"]
    model = gr.from_proto(message)
    for name, error in (("shape", "not of type shape"), ("dtype", "is missing")):
        with pytest.raises(gr.EditError, match=error):
            model.graph["x"].attrs[name]
    assert "shape=3" in str(model)


def test_a_lazy_constant_is_read_only_when_written():
    reads = []

    def load():
        reads.append(1)
        return np.float32([1, 2])

    model = model_of(lambda: tf.constant([0.0, 0.0], name="c"))
    old = model.graph["c"].attrs["value"]
    model.graph["c"].attrs["value"] = gr.Tensor.lazy(gr.DType.FLOAT32, [2], load)
    assert not model.check() and "stored outside" in str(model) and not reads
    assert run_graph(model.to_proto(), "c:0").tolist() == [1, 2]
    assert old.numpy().tolist() == [0, 0]


def test_devices_are_three_fields():
    node = model_of(lambda: placeholder("x")).graph["x"]
    node.device = "/cpu:0"
    node.assigned_device = "/cpu:1"
    node.tpu_replicate = "cluster"
    assert (node.requested_device, node.device, node.tpu_replicate) == (
        "/cpu:0",
        "/cpu:1",
        "cluster",
    )
    with pytest.raises(gr.EditError, match="not a device name"):
        node.device = "CPU:0"
    node.device = ""
    assert (node.requested_device, node.assigned_device) == ("", "")


def test_a_node_gets_only_attrs_that_its_op_allows():
    model = model_of(lambda: tf.concat([placeholder("x", shape=[1, 1, 1, 1])] * 2, 0, name="y"))
    graph, before = model.graph, model.to_proto()
    x, _, axis = graph["y"].inputs
    with pytest.raises(gr.EditError, match="no attribute 'keepdims'"):
        graph.add("Sum", [x, axis], attrs={"keepdims": True})
    with pytest.raises(gr.EditError, match="must be one of SAME, VALID"):
        graph.add("Conv2D", [x, x], attrs={"strides": [1] * 4, "padding": "same"})
    with pytest.raises(gr.EditError, match="'T' of Sqrt must be one of"):
        graph.add("Sqrt", [axis])
    with pytest.raises(gr.EditError, match="'N' of ConcatV2 needs at least 2"):
        graph["y"].inputs = [x, axis]
    assert model.to_proto() == before


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.5, "INT32"), (np.array([2**31]), "INT32"), (-1, "UINT8"), (np.nan, "INT64"), (2, "BOOL")],
)
def test_a_constant_is_never_rounded_or_wrapped_to_fit_an_integer_type(value, dtype):
    with pytest.raises(gr.EditError, match="cannot hold"):
        gr.Tensor(value, gr.DType[dtype])
    assert gr.Tensor([1.0, 0], gr.DType[dtype]).numpy().tolist() == [1, 0]


def test_a_constant_keeps_the_type_that_is_asked_of_it():
    graph = model_of(lambda: tf.constant(1.0, name="y")).graph
    with pytest.raises(gr.EditError, match="do not take int32"):
        graph["y"].attrs["value"] = 2
    with pytest.raises(gr.EditError, match="not of type float64"):
        graph.add_constant(graph["y"].attrs["value"], dtype=gr.DType.FLOAT64)
