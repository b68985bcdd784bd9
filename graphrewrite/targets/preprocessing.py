"""Cuts a model into a front that stays in TensorFlow, and the rest, which a converter takes."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphrewrite import DType, Node, Value, ancestors, ops
from graphrewrite.analysis.v1_regions import V1Regions
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, interface_of
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoint_io import parameter_name
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.cleanup.remove_identities import RemoveIdentities
from graphrewrite.passes.cleanup.strip_debug_ops import StripDebugOps
from graphrewrite.passes.control_flow.fold_branches import FoldBranches
from graphrewrite.passes.folding.fold_constants import FoldConstants
from graphrewrite.passes.functions.inline_functions import InlineFunctions
from graphrewrite.passes.interface.extract import Extract
from graphrewrite.passes.interface.keep_signatures import KeepSignatures
from graphrewrite.passes.interface.rename_inputs import RenameInputs
from graphrewrite.passes.interface.rename_outputs import RenameOutputs
from graphrewrite.passes.weights.freeze_variables import FreezeVariables
from graphrewrite.passes.weights.store_weights import StoreWeights
from graphrewrite.passes.xla.strip_xla import StripXla
from graphrewrite.pipeline.base import UntilStable
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host
from graphrewrite.targets.obstacles import Obstacle

DECODERS = re.compile(r"(Parse|Decode|ReadFile|StringSplit|(Static)?Regex|Unicode).*")
"""No target has these ops."""
_SPARSE_OPS = re.compile(r"(Sparse|Ragged|Unique).*")
_RNN_OPS = re.compile(r".*(LSTM|GRU|RNN).*")
_PADDING_OPS = ("RaggedTensorToTensor", "SparseToDense")
_ID_TYPES = (DType.INT32, DType.INT64)


@dataclass(frozen=True)
class Front:
    """A SavedModel whose outputs are inputs of the rest."""

    model: Model
    entry: Entry
    keys: Mapping[str, str]
    """The keys that a bare graph's inputs and outputs have in the two parts."""
    tensors: Sequence[str]
    """The tensors at the cut."""

    def run(self, calls: Sequence[Inputs], worker: Worker) -> list[Inputs]:
        """Calls of the original model as calls of the rest. They keep the original inputs."""
        worker.ask(Host.load, Stage("the preprocessing", self.model, [self.entry]).plain_load)
        results = []
        for call in calls:
            inputs = {self.keys.get(name, name): value for name, value in call.items()}
            outputs = worker.ask(Host.run, self.entry.request(inputs))
            results.append(inputs | dict(zip(self.entry.outputs, outputs, strict=True)))
        return results


class Splitter:
    """Holds one entry as a flat graph, and the nodes of its front, which only grows.

    The front starts with the ops that decode, parse or split text.
    """

    def __init__(self, model: Model, entry: Entry, folder: Path) -> None:
        self._folder, self._keys = folder, {}
        if entry.signature is None:
            model = on_disk(model, self._new_path(), kind="saved_model")
            entry = interface_of(model).entries[DEFAULT_SIGNATURE]
            ports = (*entry.inputs.items(), *entry.outputs.items())
            self._keys = {port.address.tensor: key for key, port in ports}
        assert entry.signature is not None
        self._model = model = model.copy()
        flatten = [FreezeVariables(), StripXla(), InlineFunctions(), RemoveIdentities()]
        simplify = UntilStable([*flatten, FoldBranches(), Prune(), FoldConstants()])
        run_pipeline(model, [KeepSignatures(names=[entry.signature]), StripDebugOps(), simplify])

        entry = interface_of(model).entries[entry.signature]
        self._inputs, self._outputs = (
            {key: model.graph.value(port.address.tensor) for key, port in ports.items()}
            for ports in (entry.inputs, entry.outputs)
        )
        self._needed = set(Scope.of(model, [entry]).top_nodes)
        self._fed = {value.node for value in self._inputs.values()}
        # Both parts may have the other nodes, such as constants and tables.
        self._varying = dict.fromkeys(
            ancestors((v.node for v in self._inputs.values()), self._readers)
        )
        self._regions = V1Regions(model.graph)
        self._front: set[Node] = set()
        self._add(self._running(DECODERS))
        # Padded ids make one input with a row for each example, where their parts make several.
        later = ancestors(self._front, self._readers)
        self._add(n for n in later if n.op in _PADDING_OPS and n.outputs[0].dtype in _ID_TYPES)

    def add_obstacles(self, obstacles: Sequence[Obstacle], missing_ops: Collection[str]) -> bool:
        """Moves what a converter refused into the front, and says whether that has grown."""
        graph = self._model.graph
        located = {each: node for each in obstacles if (node := self._top_node(each.path))}
        lacking = [node for each, node in located.items() if each.op in missing_ops]
        if self._add([*lacking, *(node for node in graph if node.op in missing_ops)]):
            return True
        # A converter that fails on one node often fails on later ones for that reason.
        failed = set(located.values()) - self._front
        later = ancestors((r for node in failed for r in self._readers(node)), self._readers)
        return self._add(node for node in failed if node not in later)

    def add_sparse_ops(self) -> bool:
        """Converters take some of these, but translate many wrongly."""
        return self._add(self._running(_SPARSE_OPS))

    @property
    def is_empty(self) -> bool:
        return not self._front

    @property
    def leaves_the_network(self) -> bool:
        """Whether the rest computes anything, and has most layers and all recurrent ones."""
        front, rest = (
            [node.op for top in part for node in self._inside(top)]
            for part in (self._front, self._varying.keys() - self._front - self._fed)
        )
        before, after = (sum(op in ops.CONTRACTIONS for op in part) for part in (front, rest))
        computes = set(rest) - ops.PASS_THROUGH - {"IdentityN", "NoOp"}
        return bool(computes) and before <= after and not any(map(_RNN_OPS.fullmatch, front))

    def split(self) -> tuple[Front, Model]:
        """The front, and the rest as a model with one signature."""
        ends = set(self._outputs.values())

        def leaves(value: Value) -> bool:
            return value in ends or any(n in self._needed - self._front for n in value.consumers)

        cut = [
            v
            for n in self._model.graph.sorted()
            if n in self._front
            for v in n.outputs
            if leaves(v)
        ]
        direct = [key for key, value in self._inputs.items() if leaves(value)]
        names = [value.name for value in cut]
        keys = _short_keys(names, taken=[*self._inputs, *self._outputs])

        front, rest = self._model.copy(), self._model.copy()
        run_pipeline(front, [Extract(outputs=names), RenameOutputs(mapping=keys), Prune()])
        run_pipeline(front, [FreezeVariables(), StoreWeights()])
        whole = Extract(inputs=[*names, *direct], outputs=list(self._outputs))
        run_pipeline(rest, [whole, RenameInputs(mapping=keys)])
        front = on_disk(front, self._new_path())
        return Front(front, interface_of(front).entries[DEFAULT_SIGNATURE], self._keys, names), rest

    def _add(self, nodes: Iterable[Node]) -> bool:
        """With all that they need, and on to where plain tensors of numbers leave the front."""

        def attached(node: Node) -> Iterator[Node]:
            readers = (r for v in node.outputs if not self._can_cut(v) for r in v.consumers)
            neighbours = (*(value.node for value in node.inputs), *readers)
            return (n for n in neighbours if n in self._varying and n not in self._fed)

        size = len(self._front)
        seeds = (node for node in nodes if node in self._varying and node not in self._fed)
        self._front.update(ancestors(seeds, attached))
        return len(self._front) > size

    def _can_cut(self, value: Value) -> bool:
        """Strings stay in TensorFlow, since the other runtimes have few ops for them."""
        dtype, regions = value.dtype, self._regions
        is_plain = dtype and dtype.numpy is not None and dtype.numpy.kind in "fiub"
        is_inside = regions.loop_around(value) or regions.is_conditional(value)
        return bool(is_plain and not value.is_ref and not is_inside)

    def _readers(self, node: Node) -> list[Node]:
        readers = (reader for value in node.outputs for reader in value.consumers)
        return [reader for reader in readers if reader in self._needed]

    def _inside(self, node: Node) -> Collection[Node]:
        """A node, and those of the functions that it calls."""
        if node.op not in ops.FUNCTIONAL_OPS:
            return [node]
        inner = Scope(self._model, [node], fed=node.inputs).nodes
        return [each for each in inner if each is node or each.graph is not node.graph]

    def _running(self, pattern: re.Pattern[str]) -> list[Node]:
        return [n for n in self._varying if any(pattern.fullmatch(m.op) for m in self._inside(n))]

    def _top_node(self, path: str) -> Node | None:
        graph, parts = self._model.graph, path.split("/")
        starts = ("/".join(parts[:end]) for end in range(len(parts), 0, -1))
        found = next((graph[name] for name in starts if name in graph), None)
        is_meant = found and (found.name == path or found.op in ops.FUNCTIONAL_OPS)
        return found if is_meant else None

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder), "model")


def _short_keys(tensors: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """From the key that `extract` gives each tensor to one made of the end of its name."""
    keys: dict[str, str] = {}
    used = {parameter_name(key).lower() for key in taken}
    for name in (tensor.removesuffix(":0") for tensor in tensors):
        key = stem = parameter_name("/".join(name.split("/")[-2:])).lower()
        count = 1
        while key in used:
            key = f"{stem}_{(count := count + 1)}"
        used.add(key)
        keys[parameter_name(name)] = key
    return keys
