"""Tells whether the paths that a model opens are its own."""

import os
from pathlib import Path

from graphrewrite.execution.staging import objects
from graphrewrite.execution.staging.scope import Scope, stored_value, value_of
from graphrewrite.execution.walks import reachable
from graphrewrite.ir.core.module import meta_graph_of, source_of
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ops import ASSIGNMENTS

_VARIABLE_QUERIES = ("ReadVariableOp", "VarIsInitializedOp", "SaveV2")


class Files:
    """`whole` is all that is run. `serving` is the part that runs when no loader feeds paths."""

    def __init__(self, whole: Scope, serving: Scope) -> None:
        self._scope = whole
        model = whole.model
        source, meta = source_of(model), meta_graph_of(model)
        self._folder = source.folder
        # What the loaders feed. The checkpoint is no single file, and is the model's own.
        self._fed: dict[Value | None, list[Path]] = {}
        self._bound: dict[Value, list[Path]] = {}
        if meta is None:
            return
        self._fed[value_of(model, meta.saver_def.filename_tensor_name)] = []
        if self._folder is not None:
            paths = [self._folder / "assets" / asset.filename for asset in assets(meta)]
            for asset, path in zip(assets(meta), paths, strict=True):
                self._fed[value_of(model, asset.tensor_info.name)] = [path]
            self._bound = {arg: paths[i : i + 1] for arg, i in objects.bound_assets(model).items()}
        self._fed = {
            v: paths for v, paths in self._fed.items() if v and v.node not in serving.nodes
        }

    def own_files(self, value: Value) -> list[Path] | None:
        """The files that a string can name, if it is certain that all are the model's own."""
        paths: list[Path] = []
        for each in reachable([value], self._sources):
            known = self._paths(each)
            if known is None and not self._assigned_to(each):
                return None
            paths += known or []
        return list(dict.fromkeys(paths)) if all(map(self._is_own, paths)) else None

    def _sources(self, value: Value) -> list[Value]:
        return self._scope.aliases(value) + self._assigned_to(value)

    def _paths(self, value: Value) -> list[Path] | None:
        """The paths that a value introduces: none if it is only forwarded, None if unknown."""
        node = value.node
        if value in self._bound:
            return self._bound[value]
        if value in self._fed:
            return self._fed[value]
        if node.op == "Const" and value not in self._scope.fed:
            texts = stored_value(node)
            if texts is not None and texts.dtype == object:
                return [Path(os.fsdecode(text)) for text in texts.flat if text]
        return None if self._scope.is_origin(value) else []

    def _assigned_to(self, value: Value) -> list[Value]:
        """TF2 keeps the path of an asset in a variable, which the initializer sets."""
        node = value.node
        if node.op != "ReadVariableOp":
            return []
        variables = self._scope.origins(node.inputs[0])
        if any(variable.node.op != "VarHandleOp" for variable in variables):
            return []
        users = [user for variable in variables for user, _ in self._scope.readers(variable)]
        writers = [user for user in users if user.op not in _VARIABLE_QUERIES]
        is_plain = all(writer.op in ASSIGNMENTS for writer in writers)
        return [writer.inputs[1] for writer in writers] if is_plain else []

    def _is_own(self, path: Path) -> bool:
        if self._folder is None or "\0" in str(path):
            return False
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._folder))
