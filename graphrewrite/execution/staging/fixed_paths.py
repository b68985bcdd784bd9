"""The paths that a model holds as constants and opens."""

import os
import re
from collections.abc import Iterator

from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.node_facts import inputs_by_port
from graphrewrite.ir.types.dtypes import DType

_READERS = re.compile(
    r"ReadFile|InitializeTableFromTextFile.*|GenerateVocabRemapping"
    r"|.*(CSV|LMDB|FixedLengthRecord|TFRecord|TextLine)Dataset.*"
)
_FILE_OPERAND = re.compile(r"filenames?|.*_file")


def file_readers(model: Model) -> list[Node]:
    return [node for graph in model.graphs for node in graph if _READERS.fullmatch(node.op)]


def fixed_paths(scope: Scope) -> Iterator[tuple[Node, Value, str]]:
    """Each node that opens one, with the constant and the path."""
    for node in (n for n in scope.nodes if _READERS.fullmatch(n.op) and n.is_well_formed):
        ports = inputs_by_port(node)
        operands = (v for port in ports if _FILE_OPERAND.fullmatch(port) for v in ports[port])
        # The name of an asset is fed by the loader, and so is no constant.
        for origin in (origin for value in operands for origin in scope.origins(value)):
            if origin.constant and origin.dtype is DType.STRING:
                texts = origin.constant.numpy().flat
                yield from ((node, origin, os.fsdecode(text)) for text in texts)
