"""The ops that the installed TensorFlow can hand to XLA."""

from __future__ import annotations

import functools

from graphrewrite.runtime import tf_import
from graphrewrite.runtime.kernels import Kernel


def xla_kernels_for(op: str) -> list[Kernel]:
    """The registrations of an op with XLA's compiler for CPUs."""
    tf_import.tensorflow()  # Outside the cache, so that withholding it always has its effect.
    return _read_kernels(op)


@functools.cache
def _read_kernels(op: str) -> list[Kernel]:
    from tensorflow.python.framework import kernels

    _register_kernels()
    return [
        Kernel(k.label, {c.name: frozenset(c.allowed_values.list.type) for c in k.constraint})
        for k in kernels.get_registered_kernels_for_op(op).kernel
        if k.device_type == "XLA_CPU_JIT"
    ]


@functools.cache
def _register_kernels() -> None:
    """TensorFlow registers these kernels when it first compiles a function."""
    tf = tf_import.tensorflow()
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [])
        y = tf.function(tf.negative, jit_compile=True, autograph=False)(x)
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        with tf.compat.v1.Session(config=config) as session:
            session.run(y, {x: 0.0})
