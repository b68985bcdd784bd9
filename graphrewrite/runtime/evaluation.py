"""Computes values with TensorFlow's own CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrewrite.errors import EditError
from graphrewrite.runtime import isolation, schema, tf_import
from graphrewrite.runtime.schema import Proto


def compute(
    graph_def: Proto, feeds: Mapping[str, Callable[[], Any]], fetches: Sequence[str]
) -> list[Any]:
    """The arrays of `fetches`, given a function that loads each feed.

    Raises `EditError` if TensorFlow rejects, fails on or crashes on any node.
    """
    serialized, ops = graph_def.SerializeToString(), {node.op for node in graph_def.node}
    arrays = {name: _Deferred(load) for name, load in feeds.items()}
    return isolation.call(_run, serialized, arrays, fetches, ops=ops)


@dataclass(frozen=True)
class _Deferred:
    """An array that is loaded as it is sent, so that only one process holds it during the run."""

    load: Callable[[], Any]

    def __array__(self, *_args: Any, **_options: Any) -> Any:
        return self.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.load(),)


def _run(graph_def: bytes, feeds: Mapping[str, Any], fetches: Sequence[str]) -> list[Any]:
    tf = tf_import.tensorflow()
    # The usual thread pool may date from before the fork, and then has no threads.
    options = tf.compat.v1.RunOptions(experimental={"use_run_handler_pool": True})
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(schema.GraphDef.FromString(graph_def), name="")
        with tf.compat.v1.Session(graph=graph, config=_config()) as session:
            results = session.run(list(fetches), dict(feeds), options)
    except (tf.errors.OpError, ValueError, TypeError) as error:
        raise EditError(f"TensorFlow cannot compute it: {_cause(error)}") from None
    # NumPy's own string type would drop trailing zero bytes.
    return [np.asarray(item, object if isinstance(item, bytes) else None) for item in results]


def _config() -> Any:
    v1 = tf_import.tensorflow().compat.v1
    config = v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    # Optimizers would reorder the arithmetic, and take longer than the one run that there is.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config


def _cause(error: Exception) -> str:
    """The line that says what went wrong, without the stack traces and node dumps around it."""
    text = (
        str(getattr(error, "message", error)).partition("\n\t [[")[0].partition("\nRegistered")[0]
    )
    line = text.strip().rpartition("\n")[2]
    return line.partition(" for '{{node")[0].partition(" used by ")[0][:200]
