"""The definitions of the ops that the installed TensorFlow registers."""

import functools

from graphrewrite.runtime import schema, schema_cache, tf_import
from graphrewrite.runtime.schema import Proto


def find_op(name: str) -> Proto | None:
    """The OpDef of a registered op. The live registry wins, since it knows loaded custom ops."""
    cached = _cached_ops()
    if not tf_import.is_imported():
        return cached.get(name)
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(name)


def op_names() -> list[str]:
    """The names of all registered ops."""
    if not tf_import.is_imported():
        return list(_cached_ops())
    return [op.name for op in schema.OpList.FromString(schema_cache.live_ops()).op]


@functools.cache
def _cached_ops() -> dict[str, Proto]:
    cached = schema_cache.cached()
    return {op.name: op for op in schema.OpList.FromString(cached.ops).op} if cached else {}
