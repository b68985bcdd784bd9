"""Reads the features of a tf.Example off the op that parses it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from graphrewrite.analysis.example_features import EXAMPLE_PARSERS, SEQUENCE_PARSERS, read_features
from graphrewrite.execution.inputs.domains import Domain, Example, Feature
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

PARSERS = EXAMPLE_PARSERS | SEQUENCE_PARSERS


def read_example(node: Node, scope: Scope, domain_of: Callable[[Value], Domain]) -> Example:
    def features(group: str) -> Iterator[Feature]:
        for each in read_features(node, scope.constant, group):
            yield Feature(
                each.key,
                np.dtype(each.dtype.numpy),
                domain_of(each.values),
                count=math.prod(size for size in each.shape.dims or () if size is not None),
                repeats=each.is_list,
                optional=each.is_optional,
            )

    return Example((*features(""), *features("context_")), tuple(features("feature_list_")))
