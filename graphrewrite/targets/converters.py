"""What stops a model in tf2onnx or the TFLite converter, found by running that converter."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from graphrewrite.errors import UsageError
from graphrewrite.execution.staging.copies import on_disk, path_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.types import op_families
from graphrewrite.passes.cleanup.strip_debug_ops import DEBUG_OPS
from graphrewrite.passes.compatibility.lower_uncommon_ops import LOWERED_OPS
from graphrewrite.runtime.worker import converters
from graphrewrite.runtime.worker.converters import ConverterInput, Refusal
from graphrewrite.runtime.worker.messages import Crashed, Rejected, Stopped
from graphrewrite.runtime.worker.process import shared_worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.targets.obstacles import CallPaths, Obstacle

_GONE_IN_PORTABLE = LOWERED_OPS | DEBUG_OPS | op_families.PARTITIONED_CALLS | {"DeviceIndex"}


def obstacles_to_onnx(model: Model, op_libraries: list[str]) -> list[Obstacle]:
    if not converters.has_tf2onnx():
        raise UsageError("tf2onnx is not installed, and only it can tell what it converts.")
    return _obstacles(model, converters.refusals_of_tf2onnx, op_libraries)


def obstacles_to_tflite(model: Model, op_libraries: list[str]) -> list[Obstacle]:
    return _obstacles(model, converters.refusals_of_tflite, op_libraries)


def _obstacles(
    model: Model, convert: Callable[[Host, ConverterInput], list[Refusal]], op_libraries: list[str]
) -> list[Obstacle]:
    refusals: list[Refusal] = []
    with tempfile.TemporaryDirectory(prefix="graphrewrite-") as folder, shared_worker() as worker:
        worker.configure(op_libraries)
        for entry in _entries(model, Path(folder, "model")):
            try:
                refusals += worker.ask(convert, entry)
            except Crashed as error:
                refusals.append(Refusal(f"the converter does not survive it: {error}"))
            except (Rejected, Stopped) as error:
                raise UsageError(f"The converter could not be asked: {error}") from None
    locator = _Locator(model)
    return list(dict.fromkeys(map(locator.obstacle, refusals)))


def _entries(model: Model, scratch: Path) -> list[ConverterInput]:
    if model.kind == "graph_def":
        inputs, outputs = ([v.name for v in values] for values in (model.inputs, model.outputs))
        entries = [ConverterInput(path_of(on_disk(model, scratch)), inputs=inputs, outputs=outputs)]
        entries *= bool(outputs)
    else:
        saved = on_disk(model, scratch, kind="saved_model")
        entries = [ConverterInput(path_of(saved), saved.tags, key) for key in saved.signatures]
    if not entries:
        raise UsageError(
            "The model has no signature or output to convert. Name one with --outputs."
        )
    return entries


class _Locator:
    """Finds the node that a converter means. It has inlined and renamed, but kept the endings."""

    def __init__(self, model: Model) -> None:
        self._paths = CallPaths(model, model.graph, device_type="CPU")
        self._by_name: dict[str, list[Node]] = {}
        for node in self._paths.nodes:
            self._by_name.setdefault(node.name, []).append(node)

    def obstacle(self, refusal: Refusal) -> Obstacle:
        node = self._find(refusal)
        op = refusal.op or (node.op if node else "")
        fix = "portable" if op in _GONE_IN_PORTABLE else ""
        if node is None:
            return Obstacle(message=refusal.reason, op=op, path=refusal.node, fix=fix)
        return self._paths.obstacle(node, refusal.reason, fix)

    def _find(self, refusal: Refusal) -> Node | None:
        parts = refusal.node.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            found = [n for n in self._by_name.get(ending, ()) if refusal.op in ("", n.op)]
            if found:
                return max(found, key=lambda n: _shared_ending(self._paths.path(n), refusal.node))
        return None


def _shared_ending(one: str, other: str) -> int:
    pairs = zip(reversed(one.split("/")), reversed(other.split("/")), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
