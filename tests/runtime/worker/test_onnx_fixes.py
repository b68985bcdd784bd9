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
    "floor_div": (lambda x: x // [2, 2, -2, 2], np.int32([-3, -4, 3, 3])),
    "floor_mod": (lambda x: x % [3, 3, -3, 3], np.int64([-4, -3, 4, 2**62])),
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
