"""Times models. This code runs in the worker process, so that no pipe is part of a figure."""

import functools
import math
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker import other_runtimes
from graphrewrite.runtime.worker.messages import Array, Load, Loader, Run
from graphrewrite.runtime.worker.sessions import Host, SessionModel, as_array

_sessions: dict[str, "TimedSession | TimedFile"] = {}
"""The models that are loaded for timing, by path."""


class Start(NamedTuple):
    load_seconds: float
    first_answer_seconds: float  # Counted from the start of the load.


def start(host: Host, load: Load, run: Run) -> Start:
    """Loads a model and makes the call once."""
    tf = tf_import.tensorflow()
    # The first session of a process starts devices and threads, whatever the model.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.no_op())
    began = time.perf_counter()
    model = session_for(load)
    loaded = time.perf_counter()
    model.bind(run)()
    return Start(loaded - began, time.perf_counter() - began)


def latency(host: Host, load: Load, run: Run, seconds: float, min_calls: int = 3) -> float:
    """The median time of a call, over about that many seconds. The model stays loaded."""
    call = session_for(load).bind(run)
    call()  # Another model has had the caches since the last turn.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(times) < min_calls:
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def quickest(host: Host, load: Load, run: Run, *, enough: float, seconds: float) -> float:
    """The time of the quickest call. It stops at one within `enough`, or after those seconds."""
    call = session_for(load).bind(run)
    best, end = math.inf, time.perf_counter() + seconds
    while best > enough and ((began := time.perf_counter()) < end or best == math.inf):
        call()
        best = min(best, time.perf_counter() - began)
    return best


def answer(host: Host, load: Load, run: Run) -> list[Array]:
    """The values of a request's fetches. The model stays loaded."""
    return session_for(load).answer(run)


def close(host: Host, load: Load) -> None:
    """Frees one model, if it is loaded."""
    if load.path in _sessions:
        _sessions.pop(load.path).close()


def uses_onednn(host: Host) -> bool:
    """Whether TensorFlow has turned oneDNN on, which by default depends on the CPU."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def unload(host: Host, *, keep: tuple[Load, ...] = ()) -> None:
    """Frees the models that were loaded for timing."""
    for path in _sessions.keys() - {load.path for load in keep}:
        _sessions.pop(path).close()


def peak_memory(host: Host) -> int:
    """The most bytes that this process has had resident."""
    status = Path("/proc/self/status")
    # On Linux, `getrusage` would give the parent's peak when that is higher.
    if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(match[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class TimedSession:
    """A loaded model, which is called as a server calls it: with no Python between its tensors."""

    def __init__(self, load: Load) -> None:
        self._session = _open_session(load)
        self._callables: dict[bytes, Any] = {}

    def close(self) -> None:
        self._callables.clear()
        self._session.close()

    def answer(self, run: Run) -> list[Array]:
        fed, computed = {key.tensor: x for key, x in run.feeds.items()}, iter(self.bind(run)())
        return [as_array(fed[k.tensor] if k.tensor in fed else next(computed)) for k in run.fetches]

    def bind(self, run: Run, *, traced: bool = False) -> Callable[..., Any]:
        """The call with its inputs. A traced one fills the `run_metadata` that it is given."""
        from tensorflow.core.protobuf import config_pb2

        tensor = self._session.graph.get_tensor_by_name
        feeds = {
            key.tensor: np.asarray(value, tensor(key.tensor).dtype.as_numpy_dtype)
            for key, value in run.feeds.items()
        }
        # A callable refuses to fetch what is fed.
        fetches = [key.tensor for key in run.fetches if key.tensor not in feeds]
        if not (fetches or run.targets):
            raise ValueError("every output is an input, so there is nothing to run")
        options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=run.targets)
        if traced:
            options.run_options.trace_level = config_pb2.RunOptions.SOFTWARE_TRACE
        # Each new callable is optimized anew, which takes as long as a first answer.
        key = options.SerializeToString()
        if key not in self._callables:
            # The public `make_callable` goes through `Session.run` as soon as anything is fed.
            self._callables[key] = self._session._make_callable_from_options(options)
        return functools.partial(self._callables[key], *feeds.values())


class TimedFile:
    """An ONNX or TFLite file in its own runtime. A request's keys are the names in the file."""

    def __init__(self, load: Load) -> None:
        self._file = other_runtimes.open_file(load.path)

    def close(self) -> None:
        del self._file

    def answer(self, run: Run) -> list[Array]:
        outputs = self.bind(run)()
        return [other_runtimes.encoded(outputs[key.key]) for key in run.fetches]

    def bind(self, run: Run, *, traced: bool = False) -> Callable[..., Any]:
        return self._file.bind({key.key: value for key, value in run.feeds.items()})


def session_for(load: Load) -> TimedSession | TimedFile:
    if load.path not in _sessions:
        is_file = load.loader is Loader.OTHER_RUNTIME
        _sessions[load.path] = TimedFile(load) if is_file else TimedSession(load)
    return _sessions[load.path]


def _open_session(load: Load) -> Any:
    if load.loader is not Loader.SESSION:
        return SessionModel(load).session
    # As a server does it. The host also checks placement, which adds a third to some loads.
    tf = tf_import.tensorflow()
    config = tf.compat.v1.ConfigProto(allow_soft_placement=load.soft_placement)
    config.gpu_options.allow_growth = True  # Other models share the GPU.
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        tf.compat.v1.saved_model.load(
            session, list(load.tags), load.path, clear_devices=load.clear_devices
        )
    return session
