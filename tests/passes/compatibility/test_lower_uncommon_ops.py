import math

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes.compatibility.lower_uncommon_ops import LOWERED_OPS
from tests.support.converters import UNCOMMON
from tests.support.folding import computing_ops
from tests.support.graphs import graph_def, nodes_of, placeholder, reasons
from tests.support.loaders import graph_session, run_graph
from tests.support.tf1 import switch_and_merge, v1

SIZES = [0, 1e-20, 1e-7, 1e-3, 0.2499, 0.25, 0.7, 1, 3, 20, 89, 200, np.inf]
POINTS = np.array([*SIZES, *(-size for size in SIZES), np.nan])


def lowered(build):
    original = graph_def(build)
    model = gr.from_proto(original)
    return original, model, gr.run(model, "lower_uncommon_ops")


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_each_formula_matches_the_kernel(dtype):
    assert set(UNCOMMON) == LOWERED_OPS

    def build():
        x, y = placeholder("x", dtype, [len(POINTS), 1]), placeholder("y", dtype, [len(POINTS)])
        for op, compute in UNCOMMON.items():
            tf.identity(compute(x, y), name=f"out_{op}")

    original, model, _ = lowered(build)
    assert not nodes_of(model, *LOWERED_OPS)
    fetches = {op: f"out_{op}:0" for op in UNCOMMON}
    tolerance = 8 * np.finfo(dtype.as_numpy_dtype).eps
    for points in (POINTS, np.linspace(-0.9, 2, len(POINTS))):
        feeds = {"x:0": points[:, None], "y:0": points}
        expected = run_graph(original, fetches, feeds, grappler=False)
        for grappler in (False, True):
            actual = run_graph(model.to_proto(), fetches, feeds, grappler=grappler)
            for op in UNCOMMON:
                np.testing.assert_allclose(actual[op], expected[op], tolerance, 1e-37, err_msg=op)


@pytest.mark.parametrize(
    ("dtype", "bits", "end"),
    [(tf.float16, 10, 2.5), (tf.bfloat16, 7, 9), (tf.float32, 23, 9), (tf.float64, 52, 26)],
)
def test_erfc_keeps_its_tail(dtype, bits, end):
    def build():  # Twice the normal distribution, which only looks like a GELU.
        tf.identity(tf.math.erfc(-placeholder("x", dtype, [None]) * 1) * 2, name="y")

    x = np.linspace(-end, end, 1001).astype(dtype.as_numpy_dtype)
    actual = run_graph(lowered(build)[1].to_proto(), "y:0", {"x:0": x}).astype(np.float64)
    x = x.astype(np.float64)
    expected = np.array([2 * math.erfc(-each) for each in x])
    # Rounding the input by one place moves the result by 2 x * x places.
    places = np.abs(actual / expected - 1) / 2.0**-bits
    assert (places < 8 + x * x).all()


def test_a_gelu_takes_the_form_that_tflite_fuses():
    def build():
        x = placeholder("x")
        return 0.5 * x * tf.math.erfc(-x * 0.5**0.5)

    assert computing_ops(lowered(build)[1]) == {"Mul": 3, "Erf": 1, "AddV2": 1}


@pytest.mark.parametrize(
    ("passes", "copy"),
    [("lower_uncommon_ops", lambda v: tf.raw_ops.DeepCopy(x=v)), ("simplify_ops", lambda v: v * 1)],
)
def test_a_copy_of_a_tf1_variable_does_not_see_a_later_write(passes, copy):
    def build():
        variable = v1.get_variable("v", initializer=[1.0], use_resource=False)
        old = copy(tf.identity(variable))
        with tf.control_dependencies([old]):
            tf.subtract(v1.assign_add(variable, [2.0]), old, name="y")

    with graph_session(gr.rewrite(graph_def(build), passes), grappler=False) as session:
        session.run("v/Assign")
        assert session.run("y:0") == 2


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_each_formula_matches_the_kernel_in_half_precision(dtype):
    points = np.array([0, 1e-3, -0.3, 0.7, 1.5, 3, -9, 11.5, 200, np.inf])
    without_kernel = {"ApproximateEqual", "AccumulateNV2"}
    if dtype is tf.bfloat16:
        without_kernel |= {"MulNoNan", "Xdivy", "Xlog1py", "Xlogy"}
    fetches = {op: f"out_{op}:0" for op in UNCOMMON if op not in without_kernel}

    def build():
        x, y = placeholder("x", dtype, [len(points), 1]), placeholder("y", dtype, [len(points)])
        for op in fetches:
            tf.identity(UNCOMMON[op](x, y), name=f"out_{op}")

    original, model, _ = lowered(build)
    feeds = {"x:0": points[:, None], "y:0": points}
    expected, actual = (run_graph(g, fetches, feeds) for g in (original, model.to_proto()))
    places = 2 * float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps)
    for op in fetches:
        old, new = (np.asarray(results[op], np.float64) for results in (expected, actual))
        np.testing.assert_allclose(new, old, places, 1e-7, err_msg=op)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (
            lambda x: tf.raw_ops.ApproximateEqual(x=x, y=tf.ones(2), tolerance=0.5),
            np.float32([1.5, 2]),
        ),
        (tf.nn.l2_loss, np.float16([200, 200])),
        (tf.math.reduce_euclidean_norm, np.float16([200, 200])),
    ],
)
def test_a_formula_has_the_bounds_of_its_kernel(build, x):
    original, model, _ = lowered(lambda: tf.identity(build(placeholder("x", x.dtype, [2])), "y"))
    expected, actual = (run_graph(g, "y:0", {"x:0": x}) for g in (original, model.to_proto()))
    np.testing.assert_array_equal(actual, expected)


def test_complex_numbers_are_left_alone():
    _, _, report = lowered(lambda: tf.math.log1p(placeholder("x", tf.complex64), name="y"))
    assert list(reasons(report)) == ["y"] and not report.changed


def test_constants_join_a_v1_loop():
    def build():
        body = lambda i, x: (i + 1, tf.math.expm1(x))  # noqa: E731
        tf.identity(tf.while_loop(lambda i, _: i < 2, body, (0, placeholder("x")))[1], name="y")

    with switch_and_merge():
        _, model, _ = lowered(build)
    assert run_graph(model.to_proto(), "y:0", {"x:0": 0.5}) == pytest.approx(
        np.expm1(np.expm1(0.5))
    )
