import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.passes.compatibility.lower_uncommon_ops import LOWERED_OPS
from tests.support.converters import UNCOMMON
from tests.support.graphs import graph_def, nodes_of, placeholder, reasons
from tests.support.loaders import run_graph
from tests.support.tf1 import switch_and_merge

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
                atol = tolerance if op == "Erfc" else 1e-37
                np.testing.assert_allclose(actual[op], expected[op], tolerance, atol, err_msg=op)


def test_the_lost_tail_of_erfc_is_reported_unless_it_is_a_factor():
    _, _, report = lowered(lambda: tf.math.log(tf.math.erfc(placeholder("x"))))
    assert "loses its tail" in report.passes[0].warnings[0]
    _, _, report = lowered(lambda: 2 * tf.math.erfc(-placeholder("x") * 0.7))
    assert report.changed and not report.passes[0].warnings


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
