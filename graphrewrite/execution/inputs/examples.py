"""Reads the features of a tf.Example off the op that parses it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphrewrite.execution.inputs.domains import Domain, Example, Feature
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import inputs_by_port, outputs_by_port
from graphrewrite.ir.types.dtypes import DType

PARSERS = frozenset(
    {
        "ParseExample",
        "ParseExampleV2",
        "ParseSingleExample",
        "ParseSequenceExample",
        "ParseSequenceExampleV2",
        "ParseSingleSequenceExample",
    }
)
_DTYPES: dict[DType | None, np.dtype[Any]] = {
    DType.FLOAT32: np.dtype("float32"),
    DType.INT64: np.dtype("int64"),
    DType.STRING: np.dtype(object),
}


def read_example(node: Node, scope: Scope, domain_of: Callable[[Value], Domain]) -> Example:
    """The six parsers name their parts alike, but each takes keys in its own way."""
    inputs, outputs = inputs_by_port(node), outputs_by_port(node)

    def keys(name: str) -> list[bytes]:
        if name in node.attrs:
            return [key.encode("utf-8", "surrogateescape") for key in node.attrs[name]]
        constants = [scope.constant(value) for value in inputs.get(name, ())]
        return [key for each in constants if each is not None for key in each.ravel().tolist()]

    def has_default(group: str, position: int) -> bool:
        defaults = inputs.get(f"{group}dense_defaults")
        default = scope.constant(defaults[position]) if defaults else None
        return bool(defaults) and (default is None or default.size > 0)

    def features(group: str) -> Iterator[Feature]:
        for kind in ("dense", "sparse", "ragged"):
            names, values = keys(f"{group}{kind}_keys"), outputs.get(f"{group}{kind}_values", ())
            for position, (key, value) in enumerate(zip(names, values, strict=True)):
                dtype = _DTYPES[value.dtype]
                if kind != "dense":
                    yield Feature(key, dtype, domain_of(value), repeats=True, optional=True)
                    continue
                dims = node.attrs[f"{group}dense_shapes"][position].dims
                yield Feature(
                    key,
                    dtype,
                    domain_of(value),
                    count=math.prod(size for size in dims if size is not None),
                    repeats=None in dims,
                    optional=has_default(group, position),
                )

    return Example((*features(""), *features("context_")), tuple(features("feature_list_")))
