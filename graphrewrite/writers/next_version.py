"""Adds a version to the folder that TF Serving watches."""

from __future__ import annotations

import os
from pathlib import Path

from graphrewrite import urls
from graphrewrite.errors import UsageError
from graphrewrite.ir.core.module import Kind
from graphrewrite.ir.model import Model, require_model
from graphrewrite.ir.storage.remote import Location, reporting
from graphrewrite.ir.storage.side_files import MESSAGE_FILES
from graphrewrite.ir.storage.versions import version_after
from graphrewrite.writers import atomic
from graphrewrite.writers.saving import check_outside_input, save


def save_next_version(model: Model, folder: str | os.PathLike[str]) -> str:
    """Writes a SavedModel under the next number in a folder of versions, and returns its path.

    In a local folder it appears whole, and two writers at once get a number each.
    """
    require_model(model)
    path = next_version_path(model, folder, format="saved_model")
    if urls.is_url(path):
        save(model, path, format="saved_model")
        return path
    base = Path(path).parent
    with atomic.staging_folder(Path(path)) as staging:
        save(model, staging / "draft", format="saved_model")
        with atomic.exclusive(base):
            # Unlike an overwrite, this fails where a writer that takes no lock has come first.
            return os.fspath((staging / "draft").rename(base / version_after(os.listdir(base))))


def next_version_path(model: Model, folder: str | os.PathLike[str], *, format: Kind | None) -> str:
    """Where the next version would go now. Refuses what `save_next_version` would."""
    if (kind := format or model.kind) != "saved_model":
        raise UsageError(f"A version is no {kind}. Give --output_format=saved_model.")
    base = os.fspath(urls.localized(folder))
    names = _names_in(base)
    if not set(MESSAGE_FILES).isdisjoint(names):
        raise UsageError(f"{base} is a model itself. Name the folder that holds the versions.")
    version = version_after(names)
    path = urls.joined(base, version) if urls.is_url(base) else os.path.join(base, version)
    check_outside_input(model, path)
    return path


def _names_in(folder: str) -> list[str]:
    if urls.is_url(folder):
        with reporting(folder, "read"):
            return [name.partition("/")[0] for name in Location.of(folder).files()]
    atomic.check_local(folder)
    try:
        return os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:
        raise UsageError(f"Cannot add a version to {folder}: {error.strerror}.") from None
