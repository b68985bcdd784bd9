"""Pairs the inputs and outputs of an ONNX or TFLite file with those of a model."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphrewrite import urls
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.staging.interface import (
    Entry,
    EntryTensor,
    choose_signature,
    interface_of,
    narrowed,
)
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.runtime.worker import other_runtimes
from graphrewrite.runtime.worker.messages import Crashed, Load, Loader, Rejected, Run, TensorKey
from graphrewrite.runtime.worker.other_runtimes import Arrays, FileInterface
from graphrewrite.runtime.worker.process import shared_worker


@dataclass(frozen=True)
class FileMatch:
    """The entry of a model that a file stands for, with the sizes that the file fixes."""

    path: str
    entry: Entry
    inputs: Mapping[str, str]
    """For each input of the entry that the file has, its name there. Likewise `outputs`."""
    outputs: Mapping[str, str]
    gaps: list[str]
    """Why the two cannot be given the same call."""

    def requests(self, inputs: Arrays) -> tuple[Load, Run]:
        """What a worker needs to time the file on the entry's inputs."""
        feeds = {TensorKey(n, n): inputs[key] for key, n in self.inputs.items() if key in inputs}
        load = Load(loader=Loader.OTHER_RUNTIME, path=self.path)
        return load, Run(signature=None, feeds=feeds, fetches=())


def is_converted_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in other_runtimes.FILE_TYPES and not os.path.isdir(path)


def match_file(model: Model, path: str, signature: str | None = None) -> FileMatch:
    """By default the entry is the one that has most of the file's names."""
    file, entries = _read_interface(path), interface_of(model).entries
    if signature is not None or not entries:
        entries = {signature: entries[choose_signature(signature, entries)]}
    offered = [entry for key, entry in entries.items() if key is not None] or entries.values()
    names = {*file.inputs, *file.outputs}

    def likeness(entry: Entry) -> tuple[int, bool, bool]:
        shared = sum(name in names for name in (*entry.inputs, *entry.outputs))
        return shared, entry.signature == file.signature, entry.signature == DEFAULT_SIGNATURE

    entry = max(offered, key=likeness)
    inputs, outputs = _paired(entry.inputs, file.inputs), _paired(entry.outputs, file.outputs)
    gaps = [f"only B has the input {n!r}" for n in file.inputs if n not in inputs.values()]
    ports = {
        key: replace(port, shape=narrowed(port.shape, file.inputs.get(inputs.get(key, ""))))
        for key, port in entry.inputs.items()
    }
    return FileMatch(path, replace(entry, inputs=ports, targets=()), inputs, outputs, gaps)


def _read_interface(path: str) -> FileInterface:
    if not os.path.isfile(path):
        raise ModelError(f"{urls.redacted(path)} is not a file on this machine.")
    if path.lower().endswith(".onnx") and not other_runtimes.is_installed("onnxruntime"):
        raise UsageError(
            "onnxruntime is not installed. Run: pip install 'graphrewrite[converters]'"
        )
    with shared_worker() as worker:
        try:
            return worker.ask(other_runtimes.interface_of_file, path)
        except (Crashed, Rejected) as error:
            raise ModelError(f"{path} does not load in its runtime: {error}") from None


def _paired(ports: Mapping[str, EntryTensor], names: Collection[str]) -> dict[str, str]:
    """By key, or by tensor or node name. The only one on each side needs no common name."""
    pairs = {key: key for key in ports if key in names}
    for key, port in ports.items():
        tensor = port.address.tensor
        for name in (f"{key}:0", tensor, tensor.removesuffix(":0")):
            if name in names and name not in pairs.values():
                pairs.setdefault(key, name)
    return dict(zip(ports, names, strict=True)) if len(ports) == len(names) == 1 else pairs
