"""Finds the files that a model opens by a fixed path, and the assets that it lacks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from graphrewrite import urls
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.module import meta_graph_of, source_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import Problem, Severity
from graphrewrite.ir.query.node_facts import inputs_by_port
from graphrewrite.ir.saved_model.files import find_side_file
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.views.summary import output_nodes

_READERS = re.compile(
    r"ReadFile|InitializeTableFromTextFile.*|GenerateVocabRemapping"
    r"|.*(CSV|LMDB|FixedLengthRecord|TFRecord|TextLine)Dataset.*"
)
_FILE_OPERAND = re.compile(r"filenames?|.*_file")


def file_problems(model: Model) -> Iterator[Problem]:
    """A file that is gone is an error. One that a SavedModel does not carry along is a warning."""
    readers = [node for graph in model.graphs for node in graph if _READERS.fullmatch(node.op)]
    # No loader minds the lack of an asset that nothing opens.
    yield from _missing_assets(model, "error" if readers else "warning")
    for node, path in _fixed_paths(model, readers) if readers else ():
        is_gone = not urls.is_url(path) and not os.path.exists(path)
        if is_gone or model.kind == "saved_model":
            fault = "does not exist" if is_gone else "is no asset, and so does not move with it"
            yield Problem(
                severity="error" if is_gone else "warning",
                kind="outside_file",
                message=f"the model reads the file '{urls.redacted(path)}', which {fault}",
                function=node.graph.name,
                node=node.name,
            )


def _missing_assets(model: Model, severity: Severity) -> Iterator[Problem]:
    meta = meta_graph_of(model)
    for asset in assets(meta) if meta is not None and source_of(model).folder else ():
        name = Path("assets", asset.filename)
        if find_side_file(model, name) is None:
            yield Problem(severity=severity, kind="asset", message=f"the asset '{name}' is missing")


def _fixed_paths(model: Model, readers: list[Node]) -> Iterator[tuple[Node, str]]:
    scope = Scope(model, [*model.initializers, *output_nodes(model)])
    for node in (node for node in readers if node in scope.nodes and node.is_well_formed):
        ports = inputs_by_port(node)
        operands = (v for port in ports if _FILE_OPERAND.fullmatch(port) for v in ports[port])
        # The name of an asset is fed by the loader, and so is no constant.
        for origin in (origin for value in operands for origin in scope.origins(value)):
            if origin.constant and origin.dtype is DType.STRING:
                yield from ((node, os.fsdecode(text)) for text in origin.constant.numpy().flat)
