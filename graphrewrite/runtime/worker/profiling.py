"""Records when each node of a call runs. This code runs in the worker process.

It reads a Session's step statistics. TensorFlow's newer profiler leaves out the kernels that it
deems cheap, which are the very ones that make a loop or a recommender slow.
"""

import statistics
import time
import timeit
from typing import Any, NamedTuple

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.worker.messages import Load, Run
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.runtime.worker.timing import latency, session_for

_MIN_TRACES, _MAX_TRACES = 3, 25
_TURN_SECONDS = 0.02
_EMPTY_LOOP_STEPS = 500


class NodeRun(NamedTuple):
    """One execution of a node, with its times in nanoseconds."""

    name: str
    op: str
    device: str
    start: int
    end: int


class Traces(NamedTuple):
    latency_seconds: float
    dispatch_seconds: float  # What the executor takes for a node, apart from its kernel's work.
    calls: list[list[NodeRun]]


def trace(host: Host, timed: Load, traced: Load, run: Run, seconds: float) -> Traces:
    """Traces calls of one model for about that long, in turns with timing those of another.

    The two may be the same. Tracing slows the executor, so a traced call's length says nothing.
    """
    call = session_for(traced).bind(run, traced=True)
    call(run_metadata=tf_import.tensorflow().compat.v1.RunMetadata())
    latency(host, timed, run, 5 * _TURN_SECONDS)
    latencies: list[float] = []
    calls: list[list[NodeRun]] = []
    end = time.perf_counter() + seconds
    while len(calls) < _MIN_TRACES or (len(calls) < _MAX_TRACES and time.perf_counter() < end):
        latencies.append(latency(host, timed, run, _TURN_SECONDS))
        for _ in range(2):  # The first refills the caches.
            metadata = tf_import.tensorflow().compat.v1.RunMetadata()
            call(run_metadata=metadata)
        calls.append(_node_runs(metadata.step_stats))
    return Traces(statistics.median(latencies), _dispatch_seconds(), calls)


def _dispatch_seconds() -> float:
    """The untraced time for each node of a loop that only counts."""
    tf = tf_import.tensorflow()
    v1 = tf.compat.v1
    with tf.Graph().as_default(), tf.device("/device:CPU:0"), v1.Session() as session:
        steps = v1.placeholder(tf.int32, ())
        loop = tf.while_loop(lambda step: step < steps, lambda step: [step + 1], [0])

        def run(count: int, **options: Any) -> None:
            session.run(loop, {steps: count}, **options)

        def seconds(count: int) -> float:
            return min(timeit.repeat(lambda: run(count), number=1, repeat=5))

        metadata, options = (
            v1.RunMetadata(),
            v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE),
        )
        run(_EMPTY_LOOP_STEPS, options=options, run_metadata=metadata)
        return max(seconds(_EMPTY_LOOP_STEPS) - seconds(0), 0) / len(
            _node_runs(metadata.step_stats)
        )


def _node_runs(step_stats: Any) -> list[NodeRun]:
    runs = [
        NodeRun(
            node.node_name,
            # The label reads `name = Op(inputs)`.
            node.timeline_label.partition(" = ")[2].partition("(")[0],
            device.device,
            node.all_start_nanos + node.op_start_rel_nanos,
            node.all_start_nanos + node.op_end_rel_nanos,
        )
        for device in step_stats.dev_stats
        for node in device.node_stats
    ]
    return sorted(runs, key=lambda run: run.start)
