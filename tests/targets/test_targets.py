import json

import pytest
import tensorflow as tf

from graphrewrite.runtime.worker import other_runtimes
from tests.support.graphs import export, graph_def, placeholder
from tests.support.verifying import worker  # noqa: F401


@pytest.fixture
def check(cli, tmp_path):
    def run(build, target, *flags):
        path = tmp_path / "graph.pb"
        path.write_bytes(graph_def(build).SerializeToString())
        return cli("check", path, f"--target={target}", *flags)

    return run


def test_cpu_blockers_come_with_their_path_and_fix(check):
    @tf.function(autograph=False)
    def inner(x):
        with tf.device("/job:ps"):
            return tf.nn.conv2d(x, tf.ones([1, 1, 2, 4]), 1, "SAME", name="conv")

    def build():
        x = placeholder("x", shape=[1, 2, 2, 4])
        tf.cond(placeholder("p", tf.bool), lambda: inner(x), lambda: x, name="choice")
        tf.raw_ops.Relu(features=placeholder("q", tf.qint8), name="relu")
        tf.raw_ops.BiasAdd(
            value=placeholder("i", tf.qint8, [1, 1]), bias=placeholder("b", tf.qint8, [1])
        )

    status, out, _ = check(build, "cpu")
    assert status == 1
    assert "error: BiasAdd has no CPU kernel for T=qint8\n  at BiasAdd\n" in out
    assert "it asks for /job:ps, which is another host" in out
    assert '  at choice/then/PartitionedCall/conv\n  fix: --passes="lower_grouped_convs"' in out


def test_only_the_branch_for_the_target_counts(check):
    from tensorflow.python.ops import control_flow_switch_case

    def on_gpu(x):
        with tf.device("/gpu:0"):
            return -x

    @tf.function(autograph=False)
    def either(x):
        return control_flow_switch_case.execute_fn_for_device(
            {"GPU": lambda: on_gpu(x)}, lambda: -x
        )

    assert check(lambda: either(placeholder("x")), "cpu")[:2] == (0, "Target cpu: no blockers.\n")


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the GPU kernel registry")
def test_an_op_without_a_gpu_kernel_blocks_only_if_it_is_pinned(check):
    def build():
        x = placeholder("x")
        tf.strings.as_string(x, name="free")
        with tf.device("/gpu:0"):
            tf.strings.as_string(tf.exp(x), name="pinned")

    status, out, _ = check(build, "gpu", "--json")
    found = {o["path"]: o["severity"] for o in json.loads(out)["obstacles"]}
    assert (status, found) == (1, {"free": "warning", "pinned": "error"})


def test_tflite_names_the_ops_that_are_not_built_in(cli, tmp_path):
    inner = tf.function(lambda x: tf.raw_ops.BesselI0e(x=tf.sinh(x, name="sinh"), name="bessel"))
    source = export(tmp_path / "in", lambda x: inner(x), tf.TensorSpec([2]))
    status, out, _ = cli("check", source, "--target=tflite", "--json")
    found = {(o["op"], o["path"].split("/", 2)[2], o["fix"]) for o in json.loads(out)["obstacles"]}
    assert status == 1
    assert found == {
        ("Sinh", "PartitionedCall/sinh", "portable(target='tflite')"),
        ("BesselI0e", "PartitionedCall/bessel", ""),
    }


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_a_frozen_graph_is_converted_as_one(check, target):
    if target == "onnx":
        pytest.importorskip("tf2onnx")
    status, out, _ = check(
        lambda: tf.raw_ops.BesselI0e(x=placeholder("x", shape=[2]), name="y"), target
    )
    assert status == 1 and "BesselI0e\n  at y\n" in out


def test_a_converter_that_is_not_installed_is_said_to_be(check, monkeypatch):
    monkeypatch.setattr(other_runtimes, "is_installed", lambda module: False)
    status, _, err = check(lambda: placeholder("x"), "onnx")
    assert status == 2 and "tf2onnx is not installed" in err
