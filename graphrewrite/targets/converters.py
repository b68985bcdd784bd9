"""What a target with a file of its own has to offer, and those of TFLite and OpenCV."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, TypeAlias

import numpy as np

from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.staging.copies import on_disk, path_of
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.passes.cleanup.merge_duplicates import MergeDuplicates
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.cleanup.remove_identities import RemoveIdentities
from graphrewrite.passes.folding.fold_batch_norms import FoldBatchNorms
from graphrewrite.passes.folding.fold_constants import FoldConstants
from graphrewrite.passes.folding.fold_input_norms import FoldInputNorms
from graphrewrite.passes.folding.simplify_ops import SimplifyOps
from graphrewrite.passes.interface.set_input_shapes import SetInputShapes
from graphrewrite.passes.presets.portable import Portable
from graphrewrite.pipeline.base import Pass, Step, UntilStable
from graphrewrite.runtime.worker import converters, other_runtimes, tflite_quantizer
from graphrewrite.runtime.worker.converters import ConverterInput, Refusal
from graphrewrite.runtime.worker.messages import Crashed, Rejected, Stopped
from graphrewrite.runtime.worker.other_runtimes import Answers, Arrays
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.quantizing import Quantizer
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.targets.frozen_graph import FrozenGraph, frozen_graph, unchanged_graph
from graphrewrite.targets.obstacles import CallPaths, Obstacle

_TRIAL_SIZE = 224
"""For a free dimension. An image network takes it, whatever its strides."""

_Convert: TypeAlias = Callable[[Host, ConverterInput, str], list[Refusal]]
Runner: TypeAlias = Callable[[Host, Sequence[Arrays]], Answers]


@dataclass(frozen=True, kw_only=True)
class Converted:
    """The file that a converter wrote, or else the obstacles that it met."""

    path: Path
    obstacles: list[Obstacle]
    inputs: Mapping[str, str] = field(default_factory=dict)
    """For each input of the entry, its name in the file. Likewise `outputs`."""
    outputs: Mapping[str, str] = field(default_factory=dict)
    run: Runner | None = None
    """What a worker calls to run the file."""
    missing_ops: frozenset[str] = frozenset()
    """Those of the obstacles' ops that the converter never takes."""
    data: Path | None = None
    """A file of weights, which has to stay beside the other under its name."""
    loops: int = 0
    """How many loops the file has that might have been one op."""
    source: ConverterInput | None = None
    """The SavedModel that the converter read, if it read one."""
    expanded: Path | None = None
    """The file as the converter wrote it, if `path` has its weights compressed again."""


class Converter(abc.ABC):
    """What `convert` and `check` need to know of a target."""

    name: ClassVar[str]
    title: ClassVar[str]
    suffix: ClassVar[str]
    keeps_state: ClassVar[bool] = False
    """Whether its files can have variables."""
    quantizer: ClassVar[Quantizer | None] = None

    def require_quantizer(self) -> Quantizer:
        if self.quantizer is None:
            raise UsageError(f"Only ONNX and TFLite files are quantized, not {self.title}'s.")
        return self.quantizer

    def pipelines(self, model: Model, entry: Entry) -> Iterator[list[Step]]:
        """The ways to prepare a model, in the order in which to try them."""
        yield [Portable()]

    def optimizations(self) -> list[Step]:
        """What may follow a pipeline, to make the file faster."""
        return []

    @abc.abstractmethod
    def check_installed(self, *, to_run: bool) -> None:
        """Names the package that is missing to convert a model, or to run the result as well."""

    @abc.abstractmethod
    def convert(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        """Converts one entry of a model. The files go into `folder`."""

    def convert_alone(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        """What a user of the converter would get without any help."""
        return self.convert(model, entry, folder, worker)

    def notes(self, entry: Entry) -> Iterator[str]:
        """What the user of the result must know."""
        yield from ()


class TfLite(Converter):
    """Through TensorFlow's converter, with built-in ops only."""

    name = "tflite"
    title = "TFLite"
    suffix = ".tflite"
    keeps_state = True
    quantizer = tflite_quantizer.QUANTIZER

    def pipelines(self, model: Model, entry: Entry) -> Iterator[list[Step]]:
        portable = Portable(target="tflite")
        yield [portable]
        shapes = {name: port.shape for name, port in entry.inputs.items() if port.shape}
        if pinned := {name: [1, *dims[1:]] for name, dims in shapes.items() if dims[0] is None}:
            yield [SetInputShapes(shapes=pinned), portable]

    def optimizations(self) -> list[Step]:
        return [removing_work()]

    def check_installed(self, *, to_run: bool) -> None:
        """TensorFlow brings both the converter and an interpreter."""

    def convert(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        converted = convert_saved_model(
            converters.convert_to_tflite, model, entry, folder / "converted.tflite", worker
        )
        run = functools.partial(other_runtimes.run_file, path=str(converted.path))
        return replace(converted, run=run)


class OpenCv(Converter):
    """A frozen graph, which OpenCV's dnn module reads itself."""

    name = "opencv"
    title = "OpenCV"
    suffix = ".pb"

    def pipelines(self, model: Model, entry: Entry) -> Iterator[list[Step]]:
        yield [Portable(target="opencv")]

    def check_installed(self, *, to_run: bool) -> None:
        if not to_run:  # A file can be made without OpenCV, but only OpenCV can say what it reads.
            require_package("cv2", package="OpenCV", extra="opencv")

    def convert(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        path = folder / "converted"
        try:
            frozen = frozen_graph(model, entry)
        except ModelError as error:
            obstacle = Obstacle(message=f"OpenCV reads only a frozen graph. {error}")
            return Converted(path=path, obstacles=[obstacle])
        return self._try(frozen, model, entry, path, worker)

    def convert_alone(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        if model.kind != "graph_def":
            return self.convert(model, entry, folder, worker)
        return self._try(unchanged_graph(model, entry), model, entry, folder / "converted", worker)

    def _try(
        self, frozen: FrozenGraph, model: Model, entry: Entry, path: Path, worker: Worker
    ) -> Converted:
        path.write_bytes(frozen.content)
        converted = Converted(path=path, obstacles=[], inputs=frozen.inputs, outputs=frozen.outputs)
        if not other_runtimes.is_installed("cv2"):
            names = list(frozen.outputs.values())
            run = functools.partial(other_runtimes.run_in_tensorflow, path=str(path), outputs=names)
            return replace(converted, run=run)
        shapes, graph = Shapes(model, trust_batch_size=True), model.graph
        types = {
            frozen.outputs[key]: (
                port.dtype.numpy,
                shapes.of(graph.value(port.address.tensor)).dims,
            )
            for key, port in entry.outputs.items()
        }
        zeros = {
            frozen.inputs[key]: np.zeros(_trial_shape(port.shape or ()))
            for key, port in entry.inputs.items()
        }
        ask = functools.partial(worker.ask, other_runtimes.refusals_of_opencv, str(path), zeros)
        run = functools.partial(other_runtimes.run_in_opencv, path=str(path), outputs=types)
        return with_refusals(replace(converted, run=run), model, ask)

    def notes(self, entry: Entry) -> Iterator[str]:
        if not other_runtimes.is_installed("cv2"):
            yield (
                "OpenCV is not installed, so TensorFlow ran the result. To have OpenCV run it: "
                "pip install 'graphrewrite[opencv]'"
            )
        ports = (*entry.inputs.values(), *entry.outputs.values())
        if any(len(port.shape or ()) in (4, 5) for port in ports):
            yield "OpenCV takes and gives images with their channels first (NCHW)"


def removing_work(*more: Pass) -> Step:
    """The passes of `serve` that save arithmetic in any runtime, and add no op that one lacks."""
    folding: list[Pass] = [FoldBatchNorms(), FoldInputNorms(), SimplifyOps()]
    cleanup: list[Pass] = [RemoveIdentities(), MergeDuplicates(), FoldConstants(), Prune()]
    return UntilStable([*more, *folding, *cleanup])


def require_package(module: str, *, package: str, extra: str) -> None:
    if not other_runtimes.is_installed(module):
        raise UsageError(f"{package} is not installed. Run: pip install 'graphrewrite[{extra}]'")


def _trial_shape(dims: Sequence[int | None]) -> list[int]:
    return [size or (_TRIAL_SIZE if axis else 1) for axis, size in enumerate(dims)]


def convert_saved_model(
    convert: _Convert,
    model: Model,
    entry: Entry,
    path: Path,
    worker: Worker,
) -> Converted:
    """A model without signatures gets one as it is saved, and so new names."""
    saved = on_disk(model, path.with_name("model"), kind="saved_model")
    signature = interface_of(saved).entries[entry.signature or "serving_default"]
    given = ConverterInput(path_of(saved), saved.tags, signature.signature, list(signature.inputs))
    inputs, outputs = (
        {key if entry.signature else port.address.tensor: key for key, port in ports.items()}
        for ports in (signature.inputs, signature.outputs)
    )
    converted = Converted(path=path, obstacles=[], inputs=inputs, outputs=outputs, source=given)
    return with_refusals(converted, model, lambda: worker.ask(convert, given, str(path)))


def with_refusals(
    converted: Converted, model: Model, ask: Callable[[], list[Refusal]]
) -> Converted:
    """Asks a converter, and adds its refusals, each at its node in `model`."""
    try:
        refusals = ask()
    except Crashed as error:
        refusals = [Refusal(f"the converter does not survive it: {error}")]
    except (Rejected, Stopped) as error:
        raise UsageError(f"The converter could not be run: {error}") from None
    obstacles = list(dict.fromkeys(map(_Locator(model).obstacle, refusals))) if refusals else []
    missing = frozenset(refusal.op for refusal in refusals if refusal.lacks_op)
    return replace(converted, obstacles=obstacles, missing_ops=missing)


class _Locator:
    """Finds the node that a converter means. It has inlined and renamed, but kept the endings."""

    def __init__(self, model: Model) -> None:
        self._paths = CallPaths(model, model.graph, device_type="CPU")
        self._by_name: dict[str, list[Node]] = {}
        for node in self._paths.nodes:
            self._by_name.setdefault(node.name, []).append(node)

    def obstacle(self, refusal: Refusal) -> Obstacle:
        if node := self._find(refusal):
            return self._paths.obstacle(node, refusal.reason)
        return Obstacle(message=refusal.reason, op=refusal.op, path=refusal.node)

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
