"""Opens the checkpoint or export that `load_weights` reads."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphrewrite import Model, UsageError, urls
from graphrewrite.ir.core.module import checkpoint_of
from graphrewrite.ir.journal import Journal
from graphrewrite.ir.object_graph.objects import CHECKPOINT_KEY
from graphrewrite.ir.saved_model.restore_spec import VARIABLE_VALUE, RestoreSpec
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.ir.variables import restore_specs_of
from graphrewrite.loaders.loading import load
from graphrewrite.runtime import schema
from graphrewrite.runtime.checkpoint import bundle


@dataclass(frozen=True)
class WeightSource:
    checkpoint: Checkpoint
    variables: Mapping[str, Sequence[RestoreSpec]]
    """The entries of each, by its name, or by its key where a checkpoint has no distinct names."""
    has_names: bool
    export: Model | None = None


def entries_of(model: Model) -> dict[str, Sequence[RestoreSpec]]:
    return {name: restore_specs_of(variable) for name, variable in model.variables.items()}


def open_source(source: str | os.PathLike[str]) -> WeightSource:
    if not urls.is_url(source) and (prefix := _checkpoint_prefix(Path(source))):
        return _of_checkpoint(Checkpoint(prefix, Journal(), is_shared=False))
    if Path(source).suffix in (".h5", ".keras"):
        raise UsageError(f"{source} is a Keras file. Load it with Keras, and export that model.")
    export = load(source)
    return WeightSource(checkpoint_of(export), entries_of(export), True, export)


def _checkpoint_prefix(path: Path) -> Path | None:
    """Of a checkpoint that is named by its prefix, its index, or the folder of a training run."""
    if path.is_dir() and any(path.glob("saved_model.pb*")):
        return None
    if (state := path / "checkpoint").is_file():
        text = state.read_text(errors="replace")
        # The folder may have moved since the file was written.
        if latest := re.search(r'^model_checkpoint_path: "(.*)"', text, re.MULTILINE):
            path /= re.split(r"[/\\]", latest[1])[-1]
    elif path.is_dir() and (indexes := sorted(path.glob("*.index"))):
        if len(indexes) > 1:
            raise UsageError(f"{path} holds several checkpoints. Name one, such as {indexes[-1]}.")
        path = indexes[0].with_suffix("")
    elif path.suffix == ".index":
        path = path.with_suffix("")
    return path if path.name and path.parent.is_dir() and bundle.files(path) else None


def _of_checkpoint(checkpoint: Checkpoint) -> WeightSource:
    keys = checkpoint.keys()
    names: dict[str, str] = {}
    if CHECKPOINT_KEY in checkpoint:
        keys = [key for key in keys if key.endswith(VARIABLE_VALUE)]
        stored = schema.TrackableObjectGraph.FromString(checkpoint[CHECKPOINT_KEY].numpy().item())
        names = {a.checkpoint_key: a.full_name for item in stored.nodes for a in item.attributes}
    has_names = len({names.get(key) for key in keys} - {None, ""}) == len(keys)
    variables = {
        names[key] if has_names else key.removesuffix(VARIABLE_VALUE): [
            RestoreSpec.whole(key, checkpoint[key].dtype)
        ]
        for key in keys
    }
    return WeightSource(checkpoint, variables, has_names)
