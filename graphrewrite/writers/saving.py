"""Writes a model with everything that belongs to it."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from graphrewrite import input_files, urls
from graphrewrite.errors import UsageError, suggestion
from graphrewrite.ir.core.module import Kind, checkpoint_of, is_modified, source_of
from graphrewrite.ir.model import Model, require_model
from graphrewrite.ir.serde.complete import for_files
from graphrewrite.ir.serde.convert_kind import converted_message
from graphrewrite.ir.storage.remote import Location, StagedSource
from graphrewrite.ir.storage.side_files import MESSAGE_FILES, VARIABLES, Source, checkpoint_beside
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.writers import atomic, uploading
from graphrewrite.writers.encoding import encode_binary, encode_text

# These describe the message as it was. No loader needs them, and a stale one misleads.
_DERIVED_FILES = frozenset(map(Path, ("fingerprint.pb", "saved_model.cpb", *MESSAGE_FILES)))


def save(
    model: Model,
    path: str | os.PathLike[str],
    *,
    format: Kind | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model to a path or a URL, whole or not at all, and never over one of its inputs.

    `format` is by default the kind that was loaded. A graph file is text if its name ends in
    `.pbtxt`. The checkpoint of a MetaGraph goes beside it.
    """
    require_model(model)
    as_text = os.fspath(path).endswith(".pbtxt")
    write_model(model, path, format or model.kind, overwrite=overwrite, as_text=as_text)


def write_model(
    model: Model,
    path: str | os.PathLike[str],
    kind: Kind,
    *,
    as_text: bool,
    overwrite: bool = False,
) -> None:
    """`save`, with the encoding of a graph file given. A SavedModel keeps its own."""
    check_destination(model, path := urls.localized(path), format=kind, overwrite=overwrite)
    if urls.is_url(path):
        write = functools.partial(write_model, model, kind=kind, as_text=as_text)
        uploading.save(os.fspath(path), kind, write, overwrite=overwrite)
        return
    target = Path(path).resolve()
    is_text = model.kind == kind and source_of(model).is_text if kind == "saved_model" else as_text
    model = for_files(model, kind)
    pieces = (encode_text if is_text else encode_binary)(converted_message(model, kind))

    with atomic.staging_folder(target) as staging:
        draft = staging / target.name
        if kind == "saved_model":
            draft.mkdir()
            _copy_side_files(model, draft)
            _write_added_files(model, draft)
            atomic.write_pieces(draft / MESSAGE_FILES[is_text], pieces)
            _write_checkpoint(checkpoint_of(model), draft / VARIABLES, needs_index=True)
        else:
            atomic.write_pieces(draft, pieces)
        if kind == "meta_graph":
            _write_checkpoint(checkpoint_of(model), checkpoint_beside(draft))
        checkpoint_of(model).check_unreplaced()
        with atomic.exclusive(target.parent):
            # Another writer may have come first.
            check_destination(model, path, format=kind, overwrite=overwrite)
            if kind == "meta_graph":
                _move_checkpoint(draft, target)
            atomic.move_into_place(draft, target)


def check_destination(
    model: Model, path: str | os.PathLike[str], *, format: Kind | None, overwrite: bool
) -> None:
    """Refuses a place that `save` would refuse, so that a caller can ask before long work."""
    kind = format or model.kind
    if kind not in get_args(Kind):
        raise UsageError(f"There is no format '{kind}'.{suggestion(kind, get_args(Kind))}")
    if urls.is_url(path := urls.localized(path)):
        check_outside_input(model, path)
        for file in uploading.check_destination(os.fspath(path), kind, overwrite=overwrite):
            _check_outside_input(model, uploading.underlying(file), path)
        return
    atomic.check_local(path)
    try:
        target = Path(path).resolve()
        replaced = [target] if target.exists() else []
        if kind == "meta_graph":
            replaced += _old_checkpoint(target)
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot write to {path}: {error}.") from None
    for written in (target, *replaced):
        check_outside_input(model, written)
    if replaced and not overwrite:
        raise UsageError(
            f"{replaced[0]} exists. Choose another output, or give --overwrite (overwrite=True)."
        )
    if target.is_dir():
        is_model = any((target / name).is_file() for name in MESSAGE_FILES)
        if kind != "saved_model":
            raise UsageError(f"{path} is a folder, and a {kind} is a file.")
        if not is_model and any(target.iterdir()):
            raise UsageError(f"{path} is a folder that is not a model, so it is not overwritten.")
    elif target.exists() and not (target.is_file() or target.is_dir()):  # It may be new by now.
        raise UsageError(f"{path} is not a regular file, so it is not overwritten.")


def check_outside_input(model: Model, path: str | os.PathLike[str]) -> None:
    """Refuses a path whose writing would touch what the model or the command was read from."""
    _check_outside_input(model, _stored_at(path), path)


def _check_outside_input(model: Model, target: Path | Location, name: object) -> None:
    for given, place in (*_inputs_of(source_of(model)), *_inputs_of_command()):
        if isinstance(target, Path) and isinstance(place, Path):
            overlaps = target.is_relative_to(place) or place.is_relative_to(target)
        elif isinstance(target, Location) and isinstance(place, Location):
            overlaps = target.overlaps(place)
        else:
            continue
        if overlaps:
            raise UsageError(f"Writing {name} would change the input, {given}. Write elsewhere.")


def _inputs_of(source: Source) -> Iterator[tuple[object, Path | Location]]:
    """The name and the place of each file and folder, also of the models that were joined in."""
    inputs = [
        source.file,
        source.folder if source.file and source.file.name in MESSAGE_FILES else None,
    ]
    inputs += bundle.files(source.checkpoint) if source.checkpoint else []
    inputs += [source.folder / name for name in source.side_files] if source.folder else []
    yield from ((given, given.resolve()) for given in filter(None, inputs))
    if isinstance(source, StagedSource):
        yield from ((source.url, uploading.underlying(origin)) for origin in source.origins)
    for other in source.imported:
        yield from _inputs_of(other)


def _inputs_of_command() -> Iterator[tuple[object, Path | Location]]:
    for given in input_files.current():
        if isinstance(place := _stored_at(given), Location) or os.path.isfile(place):
            yield given, place
        elif os.path.isdir(place):
            # A folder of versions may get a new one.
            is_model = any((place / name).is_file() for name in MESSAGE_FILES)
            yield from ((given, each) for each in ([place] if is_model else place.iterdir()))


def _stored_at(path: str | os.PathLike[str]) -> Path | Location:
    if urls.is_url(path := urls.localized(path)):
        return uploading.underlying(Location.of(os.fspath(path)))
    return Path(os.path.realpath(path))


def _copy_side_files(model: Model, draft: Path) -> None:
    source = source_of(model)
    if source.folder is None:
        return
    skipped = set(_DERIVED_FILES) if is_modified(model) else set()
    if source.checkpoint:
        skipped.update(file.relative_to(source.folder) for file in bundle.files(source.checkpoint))
        skipped.add(VARIABLES.parent)
    for name in source.side_files:
        if name in skipped:
            continue
        (draft / name).parent.mkdir(exist_ok=True)
        if (source.folder / name).is_dir():
            (draft / name).mkdir()
        else:
            shutil.copyfile(source.folder / name, draft / name)


def _write_added_files(model: Model, draft: Path) -> None:
    for name, contents in source_of(model).added_files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, bytes):
            (draft / name).write_bytes(contents)
        else:
            (shutil.copytree if contents.is_dir() else shutil.copyfile)(contents, draft / name)


def _write_checkpoint(checkpoint: Checkpoint, prefix: Path, *, needs_index: bool = False) -> None:
    """TF Serving's loader skips a V1 checkpoint, which has no index, so that is converted."""
    if checkpoint.is_empty:
        return
    prefix.parent.mkdir(exist_ok=True)
    is_v1 = checkpoint.prefix is not None and bundle.is_v1(checkpoint.prefix)
    if checkpoint.is_changed or (is_v1 and needs_index):
        kept = [key for key in checkpoint.keys() if key not in checkpoint.added]  # noqa: SIM118
        added = ((key, tensor.numpy()) for key, tensor in checkpoint.added.items())
        bundle.write(prefix, added, keep=checkpoint.reader, keep_keys=kept)
    elif checkpoint.prefix:
        files = bundle.files(checkpoint.prefix)
        if not files:
            raise FileNotFoundError(2, "The checkpoint is gone", str(checkpoint.prefix))
        for file in files:
            ending = file.name.removeprefix(checkpoint.prefix.name)
            shutil.copyfile(file, prefix.with_name(prefix.name + ending))


def _old_checkpoint(target: Path) -> list[Path]:
    return bundle.files(checkpoint_beside(target)) if target.parent.is_dir() else []


def _move_checkpoint(draft: Path, target: Path) -> None:
    """Several files cannot change in one step, so the graph is absent until its weights are in."""
    old, new = _old_checkpoint(target), sorted(set(draft.parent.iterdir()) - {draft})
    if old or new:
        for file in (target, *old):
            file.unlink(missing_ok=True)
        for file in new:
            file.replace(target.with_name(file.name))
