"""A fresh process that serves one SavedModel through a Session callable, for the benchmarks.

A path that ends in `.onnx` is served by ONNX Runtime instead.

It uses nothing of graphrewrite. Processes are forked from one that has imported TensorFlow and
done nothing else, so each starts as cold as a new server, without the seconds of the import.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
from stopwatch import Failure, Time, per_call, timed

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow"])
_SPARE_BYTES = 2 * 2**30

_answer = None  # In the child: the loaded model's answer to an input.
_request = None  # And the last input.


class ServingProcess(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(max_workers=1, mp_context=_CONTEXT)

    def start(self, model: Path, value: np.ndarray) -> tuple[Time, np.ndarray]:
        """Loads a model of one input and output: the time to its first answer, and that."""
        return self.call(_start, model, value)

    def answer(self, value: np.ndarray) -> np.ndarray:
        """The answer to another request, which `latency` then repeats."""
        return self.call(_run, value)

    def latency(self, seconds: float) -> Time:
        """The median time of an answer, over about that many seconds."""
        return self.call(_latency, seconds)

    def call(self, function, *args):
        try:
            return self.submit(_reporting_failure, function, *args).result()
        except BrokenProcessPool:
            raise Failure("the process crashed") from None


def _reporting_failure(function, *args):
    try:
        return function(*args)
    except Exception as error:  # TensorFlow's errors hold graphs, which cannot be pickled.
        raise Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from None


def _start(model, value):
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    # The first session of a process starts devices and threads, whatever the model.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.no_op())
    # A virtual machine pays extra for memory that it has not used lately. That would count against
    # whichever model loads last, so have such memory used and freed just before.
    np.ones(_SPARE_BYTES, np.uint8)

    answers = []

    def load_and_answer():
        global _answer
        _answer = _load_onnx(model) if model.suffix == ".onnx" else load_callable(model)[0]
        answers.append(_run(value))

    return timed(load_and_answer), answers[0]


def load_callable(model: Path):
    """The default signature as a server calls it, and its input keys in the order of the call."""
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(model))
    signature = meta_graph.signature_def["serving_default"]
    keys = sorted(signature.inputs)
    options = CallableOptions(
        feed=[signature.inputs[key].name for key in keys],
        fetch=[signature.outputs[key].name for key in sorted(signature.outputs)],
    )
    # The public `make_callable` looks up each feed in Python on every call.
    return session._make_callable_from_options(options), keys


def _load_onnx(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    [feed] = session.get_inputs()
    return lambda value: session.run(None, {feed.name: value})


def _run(value):
    global _request
    _request = value
    return _answer(value)[0]


def _latency(seconds):
    return per_call(lambda: _answer(_request), seconds)
