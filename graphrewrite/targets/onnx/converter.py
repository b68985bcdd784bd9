"""The ONNX target: tf2onnx translates, and ONNX Runtime runs the result."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from graphrewrite import Builder, Rules, UntilStable, Value, ancestors, ops
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.model import Model
from graphrewrite.ir.serde.complete import for_files
from graphrewrite.ir.serde.convert_kind import converted_message
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.compatibility.lower_tensor_lists import LowerTensorLists
from graphrewrite.passes.control_flow.raise_tf1_loops import RaiseTf1Loops
from graphrewrite.passes.folding.fold_constants import FoldConstants
from graphrewrite.passes.folding.fold_fake_quants import FoldFakeQuants
from graphrewrite.passes.fusion.canonicalize import Canonicalize
from graphrewrite.passes.fusion.fuse_attention import FuseAttention
from graphrewrite.passes.fusion.merge_shapes import MergeShapes
from graphrewrite.passes.fusion.simplify_layer_norms import SimplifyLayerNorms
from graphrewrite.passes.lowering.lower_feature_ops import LowerFeatureOps
from graphrewrite.passes.presets.portable import Portable
from graphrewrite.pipeline.base import Step
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker import converters, onnx_files, onnx_quantizer, other_runtimes
from graphrewrite.runtime.worker.converters import ConverterInput
from graphrewrite.runtime.worker.onnx_files import ExternalTensor, OnnxOptions
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.quantizing import Quantizer
from graphrewrite.targets.converters import (
    Converted,
    Converter,
    convert_saved_model,
    removing_work,
    require_package,
    with_refusals,
)
from graphrewrite.targets.obstacles import Obstacle
from graphrewrite.targets.onnx import cpu_kernels
from graphrewrite.targets.onnx.axis_names import named_shapes
from graphrewrite.targets.onnx.external_data import detach_weights
from graphrewrite.targets.onnx.formulas import LAYER_NORM_OPSET, mark_gelu, mark_layer_norm
from graphrewrite.targets.onnx.rnns import MarkRnns
from graphrewrite.writers import atomic
from graphrewrite.writers.encoding import encode_binary

_OLDEST_OPSET = 7  # That ONNX Runtime runs.
_QUANTIZING_OPSET = 13  # The first with a scale for each channel.


@dataclass(frozen=True, kw_only=True)
class Onnx(Converter):
    """`data_name` is the name of the file that large weights go into."""

    name = "onnx"
    title = "ONNX"
    suffix = ".onnx"
    quantizer = onnx_quantizer.QUANTIZER

    opset: int | None = None
    data_name: str = "converted.onnx.data"

    def pipelines(self, model: Model, entry: Entry) -> Iterator[list[Step]]:
        yield [_PortableForOnnx()]
        if any(node for graph in model.graphs for node in graph.find("OneHot")):
            yield [LowerFeatureOps()]  # tf2onnx alone is wrong for negative ids.

    def optimizations(self) -> list[Step]:
        return [
            Rules(cpu_kernels.RULES),
            *(RaiseTf1Loops(), FoldConstants(), MarkRnns(), Prune(), LowerTensorLists()),
            removing_work(
                Canonicalize(), SimplifyLayerNorms(device="CPU"), MergeShapes(), FuseAttention()
            ),
        ]

    def check_installed(self, *, to_run: bool) -> None:
        for module in ("tf2onnx", "onnx", "onnxruntime")[: 3 if to_run else 2]:
            require_package(module, package=module, extra="converters")
        if self.opset is not None:
            from onnx.defs import onnx_opset_version

            if self.opset not in range(_OLDEST_OPSET, onnx_opset_version() + 1):
                raise UsageError(
                    f"The opset is a whole number from {_OLDEST_OPSET} to {onnx_opset_version()}, "
                    f"the last that the installed onnx knows, and not {self.opset!r}."
                )

    def require_quantizer(self) -> Quantizer:
        if (self.opset or _QUANTIZING_OPSET) < _QUANTIZING_OPSET:
            raise UsageError(f"Quantizing needs opset {_QUANTIZING_OPSET} or a later one.")
        return super().require_quantizer()

    def convert(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        """Leaves markers and placeholders in `model`, which TensorFlow cannot run afterwards."""
        options = self._options(model, entry)  # The markers would hide which sizes are equal.
        norms = [mark_layer_norm] if (self.opset or LAYER_NORM_OPSET) >= LAYER_NORM_OPSET else []
        run_pipeline(model, [Rules([*norms, mark_gelu]), Prune()])
        weights = detach_weights(model, data := folder / self.data_name)
        options = replace(options, weights=list(weights.values()))
        scope = Scope.of(model, [entry])
        if scope.find(*ops.VARIABLES, *ops.TABLES) or ancestors(model.initializers):
            converted = _as_saved_model(model, entry, weights, options, folder, worker)
        else:
            converted = _as_graph(model, entry, weights, options, folder, worker)
        return replace(_runnable(converted, worker), data=data if weights else None)

    def convert_alone(self, model: Model, entry: Entry, folder: Path, worker: Worker) -> Converted:
        convert = _as_graph if model.kind == "graph_def" else _as_saved_model
        converted = convert(model, entry, {}, self._options(model, entry), folder, worker)
        return _runnable(converted, worker)

    def _options(self, model: Model, entry: Entry) -> OnnxOptions:
        shapes = named_shapes(model, entry)
        return OnnxOptions(opset=self.opset, signature=entry.signature, shapes=shapes)


@dataclass(frozen=True, kw_only=True)
class _PortableForOnnx(Portable):
    """It takes weights of any size, and drops an init op that no output needs."""

    name: ClassVar[str] = "portable"

    def steps(self) -> list[Step]:
        def adapted(step: Any) -> Any:
            if isinstance(step, UntilStable):
                return replace(step, passes=[p for p in step.passes if p.name != "check_size"])
            return replace(step, even_if_it_works=True) if step.name == "drop_init_op" else step

        # tf2onnx refuses the narrow ranges that training gives to weights.
        return [*map(adapted, super().steps()), FoldFakeQuants()]


def _as_saved_model(
    model: Model,
    entry: Entry,
    weights: Mapping[Value, ExternalTensor],
    options: OnnxOptions,
    folder: Path,
    worker: Worker,
) -> Converted:
    if weights:
        inputs, outputs = (
            {key: model.graph.value(port.address.tensor) for key, port in ports.items()}
            for ports in (entry.inputs, entry.outputs)
        )
        inputs |= {weight.name: value for value, weight in weights.items()}
        model.set_signature(entry.signature or "serving_default", inputs=inputs, outputs=outputs)
    convert = functools.partial(converters.convert_to_onnx, options=options)
    return convert_saved_model(convert, model, entry, folder / "converted.onnx", worker)


def _as_graph(
    model: Model,
    entry: Entry,
    weights: Mapping[Value, ExternalTensor],
    options: OnnxOptions,
    folder: Path,
    worker: Worker,
) -> Converted:
    path, source, graph = folder / "converted.onnx", folder / "graph.pb", model.graph
    inputs = {port.address.tensor: key for key, port in entry.inputs.items()}
    inputs |= {value.name: weight.name for value, weight in weights.items()}
    outputs: dict[str, str] = {}
    for key, port in entry.outputs.items():
        tensor = port.address.tensor
        if inputs.get(tensor, key) != key or tensor in outputs:  # A tensor has one name in ONNX.
            tensor = Builder(graph).Identity(graph.value(tensor)).name
        outputs[tensor] = key
    try:
        message = converted_message(for_files(model, "graph_def"), "graph_def")
        atomic.write_pieces(source, encode_binary(message))
    except ModelError as error:
        return Converted(path=path, obstacles=[Obstacle(message=str(error))])
    given = ConverterInput(str(source), inputs=list(inputs), outputs=list(outputs))
    names = {tensor: key for tensor, key in (inputs | outputs).items() if tensor != key}
    options = replace(options, names=names)
    converted = Converted(
        path=path,
        obstacles=[],
        inputs={key: key for key in entry.inputs},
        outputs={key: key for key in entry.outputs},
    )
    ask = functools.partial(worker.ask, converters.convert_to_onnx, given, str(path), options)
    return with_refusals(converted, model, ask)


def _runnable(converted: Converted, worker: Worker) -> Converted:
    if converted.obstacles:
        return converted
    path = str(converted.path)
    run = functools.partial(other_runtimes.run_file, path=path)
    return replace(converted, run=run, loops=worker.ask(onnx_files.count_loops, path))
