"""What belongs to a model besides its message: the checkpoint, assets and other files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

MESSAGE_FILES = ("saved_model.pb", "saved_model.pbtxt")  # In TensorFlow's order of preference.
VARIABLES = Path("variables", "variables")


def checkpoint_beside(file: Path) -> Path:
    """The prefix of the checkpoint that goes with a MetaGraph file."""
    name = file.name.removesuffix(".pbtxt").removesuffix(".pb").removesuffix(".meta")
    return file.with_name(name if name not in ("", file.name) else f"{file.name}.ckpt")


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a model was read from."""

    file: Path | None = None  # The file that holds the message.
    is_text: bool = False
    folder: Path | None = None  # A SavedModel's folder.
    checkpoint: Path | None = None  # The prefix of a checkpoint that exists.
    side_files: tuple[Path, ...] = ()  # Relative to `folder`; folders too.
    added_files: Mapping[Path, bytes | Path] = field(default_factory=dict)  # Contents, or a file.
    imported: tuple[Source, ...] = ()  # Their temporary files must last until this model is saved.
