"""Converts models and runs the results, with nothing of graphrewrite."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf

raw = tf.raw_ops
UNCOMMON = {
    **{
        op: lambda x, y, op=op: getattr(raw, op)(x=x)
        for op in ("Cosh", "DeepCopy", "Erfc", "Expm1", "Inv", "Log1p", "Sinh", "Tan")
    },
    **{
        op: lambda x, y, op=op: getattr(raw, op)(x=x, y=y)
        for op in ("MulNoNan", "Xdivy", "Xlog1py", "Xlogy")
    },
    **{
        op: lambda x, y, op=op: getattr(raw, op)(input=x)
        for op in ("GuaranteeConst", "PreventGradient", "Snapshot")
    },
    "AccumulateNV2": lambda x, y: raw.AccumulateNV2(inputs=[y, y * 2], shape=y.shape),
    "ApproximateEqual": lambda x, y: raw.ApproximateEqual(x=y, y=y * 1.01, tolerance=0.005),
    "EuclideanNorm": lambda x, y: raw.EuclideanNorm(input=x, axis=1, keep_dims=True),
    "L2Loss": lambda x, y: raw.L2Loss(t=x),
}
"""A use of each op that some converter lacks, on a column `x` and a row `y`."""


def run_in_onnx(folder, inputs, signature="serving_default"):
    """Converts a SavedModel as tf2onnx's command line does. Returns `{output key: array}`."""
    import onnxruntime
    from tf2onnx import convert, tf_loader

    graph_def, fed, fetched, keys = tf_loader.from_saved_model(
        str(folder), None, None, "serve", [signature], return_tensors_to_rename=True
    )
    model, _ = convert.from_graph_def(
        graph_def, input_names=fed, output_names=fetched, tensors_to_rename=keys
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def run_in_tflite(folder, inputs, signature="serving_default"):
    """Converts a SavedModel with built-in ops only. Returns `{output key: array}`."""
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), [signature])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    runner = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner(signature)
    return {key: np.array(value) for key, value in runner(**inputs).items()}


@contextlib.contextmanager
def traced_for_gpu():
    """Has Keras 3 write cuDNN's RNN ops, with the order of gates that it gives a CUDA build."""
    from keras.src.backend.tensorflow import rnn

    build = tf.sysconfig.get_build_info() | {"is_cuda_build": True, "is_rocm_build": False}
    with (
        mock.patch.object(rnn, "_is_gpu_available", lambda: True),
        mock.patch.object(tf.sysconfig, "get_build_info", lambda: build),
    ):
        yield
