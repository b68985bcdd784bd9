import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import export, nodes_of, placeholder, rewritten
from tests.support.loaders import PYTHON_LOADERS, assert_same_results

PASS = "fold_batch_norms"
raw = tf.raw_ops
IMAGE = (2, 6, 6, 2)


def statistics(shape):
    mean, variance, beta, gamma = (random(*shape, seed=seed) for seed in range(4))
    return [tf.constant(array) for array in (mean, variance**2, beta, gamma)]


def separate(x, shape=(4,)):
    return tf.nn.batch_normalization(x, *statistics(shape), 1e-3)


def fused(x, **attrs):
    mean, variance, offset, scale = statistics([4])
    attrs = {"is_training": False, "name": "norm", **attrs}
    return raw.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=mean, variance=variance, **attrs
    ).y


def conv(x, **options):
    return tf.nn.conv2d(x, random(3, 3, 2, 4), 1, "SAME", **options)


def fold(build, shape, passes=PASS, **options):
    return rewrite(
        lambda: build(placeholder("x", shape=shape)),
        passes,
        random(*shape),
        tolerance=1e-4,
        **options,
    )


LAYERS = {
    "Conv2D": (IMAGE, conv),
    "Conv3D": ((1, 3, 3, 3, 2), lambda x: tf.nn.conv3d(x, random(2, 2, 2, 2, 4), [1] * 5, "SAME")),
    "DepthwiseConv2dNative": (
        IMAGE,
        lambda x: tf.nn.depthwise_conv2d(x, random(3, 3, 2, 2), [1] * 4, "SAME"),
    ),
    "Conv2DBackpropInput": (
        IMAGE,
        lambda x: tf.nn.conv2d_transpose(x, random(3, 3, 4, 2), [2, 12, 12, 4], 2),
    ),
    "Conv3DBackpropInputV2": (
        (1, 2, 2, 2, 2),
        lambda x: tf.nn.conv3d_transpose(x, random(2, 2, 2, 4, 2), [1, 4, 4, 4, 4], 2),
    ),
    "MatMul": ((4, 4), lambda x: tf.matmul(x, random(4, 4), transpose_b=True)),
    "BatchMatMulV2": ((2, 3, 5), lambda x: raw.BatchMatMulV2(x=x, y=random(5, 4))),
}


@pytest.mark.parametrize("op", LAYERS)
def test_separate_ops_fold_into_any_layer(op):
    shape, layer = LAYERS[op]
    model, _ = fold(lambda x: separate(tf.nn.bias_add(layer(x), random(4))), shape)
    assert computing_ops(model) == {op: 1, "BiasAdd": 1}


@pytest.mark.parametrize(
    "norm",
    [
        fused,
        lambda x: fused(separate(x)),
        lambda x: separate(x, (1, 1, 1, 4)),
        lambda x: (x - random(4)) / random(4, seed=1) * 2.0 + random(1, 4),
        lambda x: random(1, 1, 4) + x,
    ],
)
def test_any_scale_and_shift_folds(norm):
    assert computing_ops(fold(lambda x: norm(conv(x)), IMAGE)[0]) == {"Conv2D": 1, "BiasAdd": 1}


def test_a_fused_norm_of_volumes_folds():
    shape, layer = LAYERS["Conv3D"]
    model, _ = fold(lambda x: fused(layer(x), data_format="NDHWC"), shape)
    assert computing_ops(model) == {"Conv3D": 1, "BiasAdd": 1}


@pytest.mark.parametrize(
    "norm", [lambda x: fused(x, data_format="NCHW"), lambda x: separate(x, (4, 1, 1))]
)
def test_the_bias_after_channels_first_is_channels_first(norm):
    # Only Grappler's layout optimizer, or oneDNN, runs such a convolution on CPU.
    def build(x):
        return norm(conv(x, data_format="NCHW"))

    def as_channels_last(model):
        node = nodes_of(model, "Conv2D")[0]
        y = tf.nn.conv2d(random(1, 4, 4, 2), node.inputs[1].constant.numpy(), 1, "SAME")
        return tf.transpose(y, [0, 3, 1, 2])

    model, _ = rewrite(lambda: build(placeholder("x", shape=[1, 2, 4, 4])), PASS)
    (bias,) = nodes_of(model, "BiasAdd")
    assert bias.attrs["data_format"] == "NCHW"
    actual = tf.nn.bias_add(as_channels_last(model), bias.inputs[1].constant.numpy(), "NCHW")
    expected = norm(tf.transpose(conv(random(1, 4, 4, 2)), [0, 3, 1, 2]))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((2, 7, 2), lambda x: tf.nn.conv1d(x, random(3, 2, 4), 1, "SAME")),
        (IMAGE, lambda x: tf.nn.atrous_conv2d(x, random(3, 3, 2, 4), 2, "SAME")),
        (
            IMAGE,
            lambda x: tf.concat(
                [tf.nn.conv2d(x, random(1, 1, 2, n), 1, "SAME") for n in (1, 3)], -1
            ),
        ),
    ],
)
def test_it_sees_through_the_end_of_1d_dilated_and_grouped_convolutions(shape, layer):
    ops = computing_ops(fold(lambda x: separate(layer(x)), shape)[0])
    assert ops["BiasAdd"] == 1 and not {"Mul", "AddV2"} & set(ops)


def test_a_scale_alone_leaves_no_bias_and_shared_weights_stay_right():
    def build(x):
        w = tf.constant(random(4, 4))
        return tf.concat([x @ w * random(4), x @ w * 3.0, x @ w], 0)

    assert computing_ops(fold(build, (2, 4))[0]) == {"MatMul": 3, "ConcatV2": 1}


@pytest.mark.parametrize(
    ("addend", "op"),
    [((1, 4), "BiasAdd"), ((4, 1), "AddV2"), ((1, 1, 4), "AddV2"), ((4, 4), "AddV2")],
)
def test_an_addition_broadcasts_as_before(addend, op):
    model, _ = fold(lambda x: x @ random(3, 4) + random(*addend), (4, 3))
    assert computing_ops(model) == {"MatMul": 1, op: 1}


@pytest.mark.parametrize(
    "tail",
    [
        lambda p: (1 - p) + 1e-9,
        lambda p: ((p - 1) + 1e-9) * 2,
        lambda p: (p * -1 + [1.0, 1.0]) + [1e-9, 1e-9],
    ],
)
def test_an_epsilon_is_not_lost_in_a_bias(tail):
    def build():
        return tf.math.log(tail(placeholder("x", shape=[1, 1]) @ [[1.0, 1.0]]))

    rewrite(build, PASS, [[1.0]])


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30, np.inf, np.nan])
def test_nan_and_infinity_come_out_as_before(scale):
    def build():
        return placeholder("x", shape=[4, 1]) @ [[1e-20, 1e20, 0.0]] * scale

    rewrite(build, PASS, [[np.inf], [-np.inf], [np.nan], [0.0]])


def test_training_mode_is_skipped():
    def build(x):
        return raw.FusedBatchNormV3(
            x=conv(x), scale=random(4), offset=random(4), mean=[], variance=[], name="norm"
        ).y

    assert "training mode" in fold(build, IMAGE)[1]["norm"]


def test_what_others_read_keeps_its_value():
    def build(x):
        y = conv(x)
        return fused(y) + y

    assert "FusedBatchNormV3" in computing_ops(fold(build, IMAGE)[0])


def test_quantized_and_half_precision_weights_are_skipped():
    def quantized(x):
        return fused(
            tf.nn.conv2d(
                x, tf.quantization.fake_quant_with_min_max_args(random(1, 1, 2, 4)), 1, "SAME"
            )
        )

    def half(x):
        return tf.multiply(tf.cast(x, tf.float16) @ random(2, 2).astype(np.float16), 1e-4, "norm")

    assert "not constant" in fold(quantized, IMAGE)[1]["norm"]
    assert "float32" in fold(half, (2, 2))[1]["norm"]


def test_a_grouped_convolution_gets_no_bias_until_it_is_lowered():
    def build(x):
        return separate(conv(x))

    _, skips = fold(build, (1, 5, 5, 4))
    assert "lower_grouped_convs" in "".join(skips.values())
    model, _ = fold(build, (1, 5, 5, 4), f"lower_grouped_convs,{PASS}", grappler=True)
    assert computing_ops(model) == {"Split": 1, "Conv2D": 2, "ConcatV2": 1, "BiasAdd": 1}


def test_a_grouped_convolution_gets_no_bias_behind_a_squeeze():
    _, skips = fold(lambda x: separate(tf.squeeze(conv(x), [1])), (2, 1, 5, 4), grappler=True)
    assert "lower_grouped_convs" in "".join(skips.values())


def test_new_constants_stay_inside_a_tf1_loop_and_branch():
    def build(x):
        def body(i, x):
            return i + 1, tf.cond(
                i < 1, lambda: separate(x @ random(4, 4)), lambda: x @ random(4, 4) * 2
            )

        return tf.while_loop(lambda i, _: i < 2, body, [0, x])[1]

    assert not nodes_of(fold(build, (2, 4), tf1=True)[0], "Mul")


def test_a_saved_model_keeps_its_answers_in_both_loaders(tmp_path):
    before = export(tmp_path / "before", lambda x: fused(conv(x)), tf.TensorSpec(IMAGE))
    after, _ = rewritten(before, PASS)
    assert not nodes_of(gr.load(after), "FusedBatchNormV3")
    calls = [("serving_default", {"x": random(*IMAGE)})]
    assert_same_results(before, after, calls, loaders=PYTHON_LOADERS, rtol=1e-4, atol=1e-4)


def test_a_norm_folds_into_a_dense_layer_on_more_than_two_axes():
    def build(x):
        return fused(tf.nn.bias_add(tf.tensordot(x, random(2, 4), 1), random(4)))

    ops = computing_ops(fold(build, IMAGE, f"fold_constants,{PASS}")[0])
    assert ops["BiasAdd"] == 1 and "FusedBatchNormV3" not in ops


def test_a_reshape_that_mixes_the_channels_is_not_crossed():
    model, _ = fold(lambda x: separate(tf.reshape(x @ random(3, 8), [-1, 4])), (2, 3))
    assert nodes_of(model, "Mul")


def test_a_norm_in_mixed_precision_is_reported():
    def build(x):
        y = tf.cast(x, tf.float16) @ np.float16(random(2, 4))
        return tf.multiply(tf.cast(tf.nn.bias_add(y, np.float16(random(4))), tf.float32), 3, "norm")

    assert "float32" in fold(build, (2, 2))[1]["norm"]
