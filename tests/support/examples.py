"""tf.Examples, and the padded tensors that stand for them, made without graphrewrite."""

import numpy as np
import tensorflow as tf


def example(**features):
    """A serialized tf.Example. Each feature is a list of floats, of integers or of bytes."""
    message = tf.train.Example()
    for name, values in features.items():
        field = {float: "float_list", int: "int64_list", bytes: "bytes_list"}[type(values[0])]
        getattr(message.features.feature[name], field).value.extend(values)
    return message.SerializeToString()


def padded(rows, padding, extra=0):
    width = max(map(len, rows)) + extra
    filled = [row + [padding] * (width - len(row)) for row in rows]
    return np.array(filled, object if isinstance(padding, bytes) else None)
