from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Graph,
    Guarantee,
    Model,
    ModelError,
    ModelPass,
    Node,
    UsageError,
    Value,
    urls,
)
from graphrewrite.execution.staging.fixed_paths import fixed_paths
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.saved_model.assets import ASSETS, add_asset, missing_assets
from graphrewrite.ir.saved_model.files import write_side_file
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.hoist_constants import hoist_constants
from graphrewrite.views.summary import output_nodes


@dataclass(frozen=True, kw_only=True)
class BundleAssets(ModelPass):
    """Copies in the files that initializers read from outside the model, as assets.

    The model then loads on a host that lacks them, such as a server. An asset that the model lists
    and lacks is copied in too. A file that is opened for each request stays outside, since loaders
    tell an asset's place only to the initializers.

    A model can name any path, so none is followed. Each file is looked for in `folder`, under the
    longest end of its path that is there: `/data/en/words.txt` as `en/words.txt` before
    `words.txt`. A link that leads out of the folder is refused.

    Options:
        folder: The local folder that holds the files.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    folder: str | os.PathLike[str]

    def run(self, model: Model, ctx: Context) -> None:
        if model.kind != "saved_model":
            raise UsageError(
                "Only a SavedModel has assets. Write one with --output_format=saved_model first."
            )
        if not os.path.isdir(self.folder):
            raise UsageError(f"{urls.redacted(os.fspath(self.folder))} is not a local folder.")
        for reader, _, path in fixed_paths(Scope(model, output_nodes(model))):
            name = urls.redacted(path)
            ctx.warn(f"The file '{name}' stays outside, since requests read it in '{reader.name}'.")
        lacking = {os.fspath(name.relative_to(ASSETS)): name for name in missing_assets(model)}
        paths = [path for own in _paths_at_init(model).values() for path in own]
        files = _find_files(paths, Path(self.folder))
        for path, file in _find_files(lacking, Path(self.folder)).items():
            if ".." in lacking[path].parts or os.path.isabs(path):
                raise ModelError(f"The asset '{path}' would lie outside the model.")
            write_side_file(model, lacking[path], file)
            ctx.count(f"copies of {file.name}")
        if files:
            _make_assets(model, files, ctx)


def _paths_at_init(model: Model) -> dict[Value, list[str]]:
    """The constants that name files for the initializers, and that no request reads."""
    served = Scope(model, output_nodes(model)).nodes
    found = {constant for _, constant, _ in fixed_paths(Scope(model, model.initializers))}
    constants = (value for graph in model.graphs for node in graph for value in node.outputs)
    return {
        value: [os.fsdecode(text) for text in value.constant.numpy().flat]
        for value in (constants if found else ())
        if value in found and value.node not in served and value.constant
    }


def _find_files(paths: Iterable[str], folder: Path) -> dict[str, Path]:
    found = {path: _find_file(path, folder) for path in paths}
    if missing := [f"'{urls.redacted(path)}'" for path, file in found.items() if not file]:
        raise UsageError(f"{folder} has no file with the name of {', '.join(missing)}.")
    files = {path: file for path, file in found.items() if file}
    spellings: dict[Path, str] = {}
    for path, file in files.items():
        if os.path.normpath(other := spellings.setdefault(file, path)) != os.path.normpath(path):
            raise UsageError(
                f"{file} could be '{urls.redacted(other)}' or '{urls.redacted(path)}'. Put each "
                "into a subfolder that is named like its own."
            )
    return files


def _find_file(path: str, folder: Path) -> Path | None:
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]
    for end in (parts[start:] for start in range(len(parts))):
        if ".." not in end and os.path.isfile(file := folder.absolute().joinpath(*end)):
            if not file.resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"{file} is a link that leads out of {folder}. Copy the file in.")
            return file
    return None


def _make_assets(model: Model, files: Mapping[str, Path], ctx: Context) -> None:
    def path_constants(graph: Graph) -> list[Node]:
        return [value.node for value in _paths_at_init(model) if value.node.graph is graph]

    if warning := drop_object_graph(model):
        ctx.warn(warning)
    remove_dead_code(model)
    hoist_constants(model, path_constants, ctx)
    assets: dict[Path, Value] = {}
    for constant, paths in _paths_at_init(model).items():
        if constant.node.graph is not model.graph:
            raise ModelError(
                f"'{urls.redacted(paths[0])}' cannot become an asset, since the function "
                f"'{constant.node.graph.name}' that names it cannot take another argument."
            )
        for file in dict.fromkeys(files[path] for path in paths if files[path] not in assets):
            assets[file] = Builder(model.graph).constant(os.fsencode(file.name), name="asset_path")
            add_asset(model, assets[file], file.name, file, prefix=file.parent.name)
            ctx.count(f"copies of {file.name}")
        b, shape = Builder(constant.node), np.array(constant.shape.dims, np.int32)
        fed = [assets[files[path]] for path in paths]
        constant.node.become("Identity", [b.Reshape(b.Pack(fed), shape) if shape.size else fed[0]])
