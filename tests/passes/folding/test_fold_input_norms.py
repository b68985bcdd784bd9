import numpy as np
import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import placeholder

nn = tf.nn
SCALE, SHIFT = np.float32([0.5, 2, 3]), random(3)


def fold(layer, norm=lambda x: x * SCALE + SHIFT):
    def build():
        return layer(norm(nn.relu(placeholder("x", shape=[None, 4, 4, 3]))))

    extremes = random(3, 4, 4, 3)
    extremes[0, 0, 0, 0], extremes[1, -1, -1, -1] = np.nan, np.inf
    model, _ = rewrite(build, "fold_input_norms", extremes, random(0, 4, 4, 3), tolerance=1e-4)
    return computing_ops(model)


def convolve(x, window=3, padding="VALID"):
    return nn.conv2d(x, random(window, window, 3, 2), 1, padding)


def batch_norm(x):
    return tf.compat.v1.nn.fused_batch_norm(x, SCALE, SHIFT, -SHIFT, SCALE, is_training=False)[0]


@pytest.mark.parametrize(
    "layer",
    [
        convolve,
        lambda x: convolve(x, 1, "SAME"),
        lambda x: convolve(x, 2, "SAME"),
        lambda x: convolve(x, 1, [[0, 0], [1, 0], [0, 2], [0, 0]]),
        lambda x: nn.bias_add(convolve(nn.max_pool2d(x, 2, 1, "SAME")), random(2)),
        lambda x: convolve(nn.avg_pool2d(x, 3, 1, "SAME")),
        lambda x: nn.depthwise_conv2d(x, random(2, 2, 3, 2), [1] * 4, "VALID"),
        lambda x: nn.bias_add(nn.depthwise_conv2d(x, random(2, 2, 3, 1), [1] * 4, "VALID"), SHIFT),
        lambda x: tf.reshape(x, [-1, 48]) @ random(48, 2),
        lambda x: tf.matmul(tf.reduce_mean(x, [1, 2]), random(2, 3), transpose_b=True),
        lambda x: nn.bias_add(tf.reshape(x @ random(3, 2), [-1, 16, 2]), random(2)),
    ],
)
@pytest.mark.parametrize("norm", [batch_norm, lambda x: x * SCALE + SHIFT])
def test_a_norm_leaves_one_bias(layer, norm):
    found = fold(layer, norm)
    assert found["BiasAdd"] == 1
    assert not {"Mul", "AddV2", "FusedBatchNormV3"} & found.keys()


def test_a_mean_is_still_subtracted_first():
    assert fold(convolve, lambda x: (x - 1000) / SCALE) == {"Relu": 1, "Sub": 1, "Conv2D": 1}


@pytest.mark.parametrize(
    ("layer", "norm"),
    [
        (lambda x: convolve(nn.max_pool2d(x, 2, 1, "SAME")), lambda x: x * -SCALE),
        (lambda x: convolve(x, 3, "SAME"), lambda x: x * [0.0, 1, 1] + SHIFT),
        (convolve, lambda x: x * SCALE + 1000),
        (convolve, lambda x: x * random(4, 1)),
        (convolve, lambda x: x * x * SCALE),
        (lambda x: convolve(x, 1)[..., :1] + x, lambda x: x * SCALE),
        (lambda x: tf.reshape(x, [-1, 4]) @ random(4, 2), lambda x: x * SCALE),
        (lambda x: tf.reduce_mean(x, [1, 3])[:, :3] @ random(3, 2), lambda x: x * SCALE),
        (lambda x: nn.conv2d(x, random(1, 1, 1, 3), 1, "VALID"), lambda x: x * SCALE),
    ],
)
def test_what_cannot_be_folded_stays(layer, norm):
    def build():
        return layer(norm(nn.relu(placeholder("x", shape=[None, 4, 4, 3]))))

    assert computing_ops(rewrite(build, "fold_input_norms")[0]) == computing_ops(
        rewrite(build, "")[0]
    )


@pytest.mark.parametrize(("other", "multiplications"), [(lambda x: x * SCALE, 0), (tf.sin, 1)])
def test_shared_weights_are_copied_only_if_all_readers_have_a_norm(other, multiplications):
    def build():
        x, weights = placeholder("x", shape=[None, 3]), tf.constant(random(3, 2))
        return (nn.relu(x) * SCALE) @ weights + other(tf.tanh(x)) @ weights

    model, _ = rewrite(build, "fold_input_norms", random(4, 3), tolerance=1e-5)
    assert computing_ops(model).get("Mul", 0) == multiplications
