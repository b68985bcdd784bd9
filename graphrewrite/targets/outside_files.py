"""Finds the files that a model opens by a fixed path, and the assets that it lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator

from graphrewrite import urls
from graphrewrite.execution.staging.fixed_paths import file_readers, fixed_paths
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import Problem, Severity
from graphrewrite.ir.saved_model.assets import missing_assets
from graphrewrite.views.summary import output_nodes


def file_problems(model: Model) -> Iterator[Problem]:
    """A file that is gone is an error. One that a SavedModel does not carry along is a warning."""
    has_readers = bool(file_readers(model))
    severity: Severity = "error" if has_readers else "warning"  # No loader minds an unread asset.
    for name in missing_assets(model):
        yield Problem(severity=severity, kind="asset", message=f"the asset '{name}' is missing")
    scope = Scope(model, [*model.initializers, *output_nodes(model)] if has_readers else ())
    for node, _, path in fixed_paths(scope):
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
