"""TensorFlow's message classes by name, such as `schema.GraphDef`, without importing it.

They live in protobuf's default pool, so they are the very classes that TensorFlow uses.
"""

import functools
import importlib
from typing import Any, TypeAlias

from google.protobuf import descriptor_pool, message_factory

from graphrewrite.runtime import schema_cache

Proto: TypeAlias = Any
"""A message of one of these classes."""

MAX_MESSAGE_BYTES = 2**31 - 1


def __getattr__(name: str) -> Any:
    if not name[0].isupper():
        raise AttributeError(name)
    try:
        descriptor = _pool().FindMessageTypeByName(f"tensorflow.{name}")
    except KeyError:
        raise AttributeError(name) from None
    globals()[name] = message_factory.GetMessageClass(descriptor)
    return globals()[name]


@functools.cache
def _pool() -> Any:
    pool: Any = descriptor_pool.Default()
    if cached := schema_cache.cached():
        for well_known in ("any_pb2", "wrappers_pb2"):
            importlib.import_module(f"google.protobuf.{well_known}")
        for file in cached.files:
            pool.AddSerializedFile(file)
    else:
        for module in schema_cache.MESSAGE_MODULES:
            importlib.import_module(module)
    return pool
