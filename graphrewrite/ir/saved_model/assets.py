"""The files whose paths the loaders feed."""

from __future__ import annotations

from pathlib import Path

from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.name_table import assets, editing_metadata, gather_assets
from graphrewrite.ir.saved_model.files import find_side_file, write_side_file

ASSETS = Path("assets")


def add_asset(model: Module, path: Value, name: str, contents: bytes | Path, prefix: str) -> None:
    """Has loaders feed `path` with a new file's place. A `name` that is taken gets the prefix."""
    while find_side_file(model, ASSETS / name) is not None:
        name = f"{prefix}_{name}"
    write_side_file(model, ASSETS / name, contents)
    with editing_metadata(model) as meta:
        gather_assets(meta)
        meta.asset_file_def.add(filename=name, tensor_info={"name": path.name})


def missing_assets(model: Module) -> list[Path]:
    """The files that a SavedModel lists and lacks."""
    meta = model._meta_graph
    listed = assets(meta) if meta is not None and model._source.folder else ()
    names = (ASSETS / asset.filename for asset in listed)
    return [name for name in names if find_side_file(model, name) is None]
