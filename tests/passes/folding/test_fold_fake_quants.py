import pytest
import tensorflow as tf

from tests.support.folding import computing_ops, random, rewrite
from tests.support.graphs import placeholder

quantization = tf.quantization


@pytest.mark.parametrize(
    "quantize",
    [
        lambda x: quantization.fake_quant_with_min_max_args(x, -1, 2, num_bits=4),
        lambda x: quantization.fake_quant_with_min_max_vars(x, -1.0, 1.0, narrow_range=True),
        lambda x: quantization.fake_quant_with_min_max_vars_per_channel(x, [-1, -2.0], [1, 3.0]),
        lambda x: quantization.quantize_and_dequantize_v2(x, 0.0, 0.0, range_given=False),
    ],
)
def test_weights_are_rounded_once_and_activations_on_each_run(quantize):
    def build():
        return quantize(placeholder("x", shape=[None, 2])) @ quantize(random(2, 2))

    model, _ = rewrite(build, "fold_fake_quants", random(4, 2))
    assert sorted(computing_ops(model).values()) == [1, 1]
    kept, _ = rewrite(build, "portable")
    assert sorted(computing_ops(kept).values()) == [1, 2]
