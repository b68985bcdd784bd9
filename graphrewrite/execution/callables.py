"""A model's signature as a function in this process."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphrewrite.errors import UsageError
from graphrewrite.execution.staging.copies import on_disk, path_of
from graphrewrite.execution.staging.interface import choose_signature, interface_of
from graphrewrite.ir.core.module import meta_graph_of, source_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.storage.remote import TemporaryFolder
from graphrewrite.runtime import live_objects


class SignatureFunction:
    """Takes a signature's inputs as keywords, and returns a dict of its outputs as tensors."""

    def __init__(self, model: Model, signature: str) -> None:
        staging = TemporaryFolder()
        saved = on_disk(model, staging.path / "model", kind="saved_model")
        choose_signature(signature, saved.signatures)
        self._signature = signature
        self._inputs = list(interface_of(saved).entries[signature].inputs.values())
        self._kinds = {key: t.kind for key, t in saved.signatures[signature].inputs.items()}
        meta = meta_graph_of(saved)
        assert meta is not None
        self._optional = set(meta.signature_def[signature].defaults)
        self._call = live_objects.load_signature(path_of(saved), saved.tags, signature)
        # The weights are in memory now, but a call may still read an asset.
        source = source_of(saved)
        has_assets = any(Path("assets") in name.parents for name in source.side_files)
        self._files = (staging, source) if has_assets else None

    def __repr__(self) -> str:
        return f"<signature {self._signature!r} of {', '.join(self._kinds) or 'no inputs'}>"

    def __call__(self, /, *positional: Any, **inputs: Any) -> Mapping[str, Any]:
        takes = f" It takes {', '.join(map(repr, sorted(self._kinds))) or 'none'}."
        if positional:
            raise UsageError(f"Give the inputs of {self._signature!r} by keyword.{takes}")
        for key in inputs.keys() - self._kinds.keys():
            raise UsageError(f"{self._signature!r} has no input {key!r}.{takes}")
        for key in self._kinds.keys() - inputs.keys() - self._optional:
            raise UsageError(f"The input {key!r} of {self._signature!r} is missing.{takes}")
        arguments = {}
        for address in (port.address for port in self._inputs if port.address.key in inputs):
            value = inputs[address.key]
            if self._kinds[address.key] != "dense":
                value = live_objects.components(value)[address.component]
            arguments[address.key + address.suffix] = value
        return self._call(**arguments)
