"""Times a model. This code runs in the worker process, so that no pipe is part of a figure."""

import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker.messages import Load, Loader, Run
from graphrewrite.runtime.worker.sessions import Host

_MIN_CALLS = 3

_calls: dict[Host, Callable[[], object]] = {}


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
    _calls[host] = _load(host, load, run)
    loaded = time.perf_counter()
    _calls[host]()
    return Start(loaded - began, time.perf_counter() - began)


def latency(host: Host, seconds: float) -> float:
    """The median time of the started call, over about that many seconds."""
    call = _calls[host]
    call()  # Another process has had the caches since the last turn.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(times) < _MIN_CALLS:
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def rehearse(host: Host, load: Load, run: Run) -> None:
    """Does what `start` does, and keeps nothing."""
    _load(host, load, run)()
    host.unload()


def peak_memory(host: Host) -> int:
    """The most bytes that this process has had resident."""
    status = Path("/proc/self/status")
    # On Linux, `getrusage` would give the parent's peak when that is higher.
    if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(match[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _load(host: Host, load: Load, run: Run) -> Callable[[], object]:
    if load.loader is not Loader.SESSION:
        host.load(load)
        return lambda: host.run(run)
    # As a server does it. The host also checks placement, which adds a third to some loads.
    tf = tf_import.tensorflow()
    config = tf.compat.v1.ConfigProto(allow_soft_placement=load.soft_placement)
    config.gpu_options.allow_growth = True  # The other model shares the GPU.
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        tf.compat.v1.saved_model.load(session, list(load.tags), load.path)
    fetches = [*(address.tensor for address in run.fetches), *run.targets]
    feeds = {address.tensor: value for address, value in run.feeds.items()}
    return lambda: session.run(fetches, feeds)
