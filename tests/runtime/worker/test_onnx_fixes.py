import numpy as np
import pytest
import tensorflow as tf

from graphrewrite.runtime.worker import onnx_fixes
from graphrewrite.runtime.worker.converters import ConverterInput, convert_to_onnx
from tests.support.verifying import graph_def, placeholder

pytest.importorskip("tf2onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def imputed(x):
    return tf.where(tf.math.is_finite(x), x, 0.5)


CASES = {
    "select": (imputed, np.float32([1, np.nan, -np.inf])),
    "one_hot": (lambda x: tf.one_hot(x, 3), np.int32([-1, 0, 2, 3])),
    "one_hot_of_integers": (lambda x: tf.one_hot(x, 3, 7, 2, axis=0), np.int64([-1, 0, 2])),
    "one_hot_of_a_scalar": (lambda x: tf.one_hot(x, 3), np.array(-1, np.int32)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_workaround_is_right_and_still_needed(case, tmp_path, monkeypatch):
    function, x = CASES[case]
    source, output = tmp_path / "model.pb", str(tmp_path / "model.onnx")
    source.write_bytes(
        graph_def(lambda: function(placeholder(x.dtype, x.shape))).SerializeToString()
    )

    def is_right():
        entry = ConverterInput(str(source), inputs=["x:0"], outputs=["y:0"])
        assert not convert_to_onnx(None, entry, output)
        [y] = onnxruntime.InferenceSession(output).run(None, {"x:0": x})
        return np.array_equal(y, function(x))

    assert is_right()
    monkeypatch.setattr(onnx_fixes, "REWRITERS", ())
    assert not is_right()
