"""Puts a model where the worker can load it, and works out what loading it will run."""

import contextlib
import functools
import math
import os
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from graphrewrite.errors import ModelWarning
from graphrewrite.execution.staging import objects
from graphrewrite.execution.staging.copies import path_of
from graphrewrite.execution.staging.files import Files
from graphrewrite.execution.staging.interface import Entry
from graphrewrite.execution.staging.scope import Scope, value_of
from graphrewrite.ir.core.module import Kind, checkpoint_of, meta_graph_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.metadata.name_table import INIT_SIGNATURE
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import COLOCATION
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import ASSIGNMENTS, TABLE_INITIALIZERS, VARIABLES
from graphrewrite.runtime import schema
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.runtime.worker.messages import Array, Load, Loader
from graphrewrite.writers.saving import save

_TABLE_FILLERS = TABLE_INITIALIZERS | {"InitializeTableFromDataset"}

# The one loader that runs a model's top graph as a server would.
PLAIN_LOADERS: dict[Kind, Loader] = {
    "saved_model": Loader.SESSION,
    "meta_graph": Loader.GRAPH_DEF,
    "graph_def": Loader.GRAPH_DEF,
}


class Stage:
    """A model on disk, ready to run some of its entries."""

    def __init__(self, name: str, model: Model, entries: Sequence[Entry]) -> None:
        self.name = name
        self.model = model
        self.entries = entries
        self.serving = Scope.of(model, entries)
        self._seeded: dict[str, Array] = {}
        self._restore = self._restore_op()
        self._assignments: list[Node] = []

    def prepare(self, other: "Stage", seed: int) -> None:
        """Chooses how to set the unset variables, alike in this model and the other."""
        # What only the other model still updates has to be set here too, to show the difference.
        updated = [node.name for node in other.serving.updated_variables]
        used = [node.name for node in self.serving.top_nodes if node.op in VARIABLES]
        names = dict.fromkeys([*used, *updated])
        theirs = other._unset_variables(names)
        for name, initializer in self._unset_variables(names).items():
            if initializer and theirs.get(name, initializer):
                self._assignments.append(initializer)
            elif (value := _seeded_value(self.model.graph[name], seed)) is not None:
                self._seeded[name] = value

    def variable(self, name: str) -> Node | None:
        """The variable of that name in the top graph, if there is one."""
        graph = self.model.graph
        return graph[name] if name in graph and graph[name].op in VARIABLES else None

    def _unset_variables(self, names: Iterable[str]) -> dict[str, Node | None]:
        """Those that no checkpoint restores, each with its initializer if that can be used."""
        if self.model.kind == "saved_model":  # Its loader sets them.
            return {}
        restored = Scope(self.model, self._restore).nodes
        variables = filter(None, map(self.variable, names))
        return {v.name: self._fixed_initializer(v) for v in variables if v not in restored}

    @property
    def made_up_variables(self) -> Collection[str]:
        """The names of the variables that `prepare` gave seeded values."""
        return self._seeded.keys()

    @property
    def reference_loader(self) -> Loader | None:
        """The loader that a SavedModel was written for. Where loaders disagree, it is right."""
        if self.model.kind != "saved_model":
            return None
        return Loader.OBJECTS if objects.is_loaded_as_objects(self.model) else Loader.SESSION

    @property
    def names_devices(self) -> bool:
        """Whether soft placement could make a difference."""
        nodes = (node for graph in self.model.graphs for node in graph.nodes)
        return any(node.device or COLOCATION in node.attrs for node in nodes)

    @functools.cached_property
    def _setup(self) -> list[list[Node]]:
        """What follows the import of the graph, step by step."""
        if self.model.kind == "saved_model":
            last = self._saved_model_initializers()
        else:
            last = list(
                filter(self._is_needed, self.model.initializers or self._table_initializers())
            )
        return [self._restore, self._assignments, *([node] for node in last)]

    @functools.cached_property
    def loading(self) -> Scope:
        """What any loader runs before the first call, and the object graph's signatures."""
        roots = [node for step in self._setup for node in step]
        return Scope(self.model, roots, functions=objects.loaded_functions(self.model))

    @functools.cached_property
    def whole(self) -> Scope:
        """All that any loader runs."""
        roots = [*self.serving.top_nodes, *(node for step in self._setup for node in step)]
        functions = objects.loaded_functions(self.model)
        return Scope(self.model, roots, functions=functions, fed=self.serving.fed)

    @functools.cached_property
    def files(self) -> Files:
        """The files that the model opens."""
        return Files(self.whole, self.serving)

    def load(self, loader: Loader, *, soft_placement: bool) -> Load:
        """The worker's request to load and initialize the model."""
        model, meta = self.model, meta_graph_of(self.model)
        setup = self._setup if model.kind != "saved_model" else ()
        feeds = {}
        if meta is not None and (prefix := checkpoint_of(model).prefix) and self._restore:
            feeds[meta.saver_def.filename_tensor_name] = _restore_path(prefix)
        return Load(
            loader=loader,
            path=path_of(model),
            tags=model.tags,
            holds_meta_graph=model.kind == "meta_graph",
            soft_placement=soft_placement,
            # Soft placement looks for another device, but never for another machine.
            clear_devices=soft_placement and any(map(_is_remote, model.graph.nodes)),
            variables=self._seeded,
            initializers=tuple(tuple(node.name for node in step) for step in setup if step),
            initializer_feeds=feeds,
        )

    @property
    def plain_load(self) -> Load:
        """The request to load it as a server would, on whichever devices there are."""
        return self.load(PLAIN_LOADERS[self.model.kind], soft_placement=True)

    def load_copy(self, copy: Model, path: Path, like: Load | None = None) -> Load:
        """Writes an instrumented copy. It is loaded without Grappler, which could move a probe."""
        with warnings.catch_warnings():  # They would speak of an output, and there is none.
            warnings.simplefilter("ignore", ModelWarning)
            save(copy, path, overwrite=True)
        return replace(like or self.plain_load, path=str(path), optimize=False)

    def _restore_op(self) -> list[Node]:
        meta = meta_graph_of(self.model)
        if meta is None or checkpoint_of(self.model).is_empty:
            return []
        return list(self._named([meta.saver_def.restore_op_name]))

    def _fixed_initializer(self, variable: Node) -> Node | None:
        """An assignment that serving does not run, and that initializes it deterministically."""
        # Where the checkpoint is missing, zero biases and unit scales would hide many faults.
        is_weight = DType(variable.attrs["dtype"]).is_floating
        if is_weight and self.model.kind == "meta_graph" and not self._restore:
            return None
        for node in variable.consumers:
            if (
                node.op in ASSIGNMENTS
                and node not in self.serving.nodes
                and not node.control_inputs
            ):
                needed = Scope(self.model, [value.node for value in node.inputs[1:]])
                if all(each.is_pure and not each.can_be_fed for each in needed.nodes):
                    return node
        return None

    def _table_initializers(self) -> Iterator[Node]:
        """A bare graph has no list of them, so they are found by the tables that they fill."""
        tables = [n for n in self.serving.top_nodes if "HashTable" in n.op]
        users = {user: None for table in tables for user in table.consumers}
        for node in users:
            if node not in self.serving.nodes:
                used = {each.op for each in Scope(self.model, [node]).nodes}
                if used & _TABLE_FILLERS and "RestoreV2" not in used:
                    yield node

    def _is_needed(self, initializer: Node) -> bool:
        """Whether it may set anything that the entries use. A training graph has many others."""
        return not _state_in(Scope(self.model, [initializer])).isdisjoint(self._used_state)

    @functools.cached_property
    def _used_state(self) -> set[str]:
        return _state_in(self.serving)

    def _saved_model_initializers(self) -> list[Node]:
        """The init op that the loaders pick, or else what `tf.saved_model.load` falls back on."""
        meta = meta_graph_of(self.model)
        assert meta is not None
        collections = meta.collection_def
        if INIT_SIGNATURE in meta.signature_def:
            outputs = meta.signature_def[INIT_SIGNATURE].outputs
            return list(self._named(info.name for info in outputs.values()))
        for key in ("saved_model_main_op", "legacy_init_op"):
            if key in collections and collections[key].node_list.value:
                return list(self._named(collections[key].node_list.value))
        names = []
        local = collections.get("local_variables")
        for payload in local.bytes_list.value if local else ():
            with contextlib.suppress(DecodeError):
                names.append(schema.VariableDef.FromString(payload).initializer_name)
        return [*self._named(names), *self.model.initializers]

    def _named(self, names: Iterable[str]) -> Iterator[Node]:
        graph = self.model.graph
        for name in names:
            if name in graph:
                yield graph[name]
            elif value := value_of(self.model, name):
                yield value.node


def _state_in(scope: Scope) -> set[str]:
    """The shared names of the variables, tables and other resources in a scope."""
    holders = (node for node in scope.nodes if "shared_name" in node.attrs or node.op in VARIABLES)
    return {node.attrs.get("shared_name") or node.name for node in holders}


def _is_remote(node: Node) -> bool:
    device = parse_device(node.requested_device)
    return bool(device and (device.job not in (None, "localhost") or device.replica or device.task))


def _restore_path(prefix: Path) -> bytes:
    """The oldest format has no index, and TensorFlow finds its shards by a pattern."""
    is_sharded = bundle.files(prefix)[0].name.startswith(f"{prefix.name}-")
    return os.fsencode(prefix) + b"-?????-of-?????" * is_sharded


def _seeded_value(variable: Node, seed: int) -> Array | None:
    """Weights that keep signals at their size, and are positive where they may be variances."""
    dtype, dims = DType(variable.attrs["dtype"]).numpy, variable.attrs["shape"].dims
    if dtype is None or dims is None or None in dims:
        return None
    if not DType(variable.attrs["dtype"]).is_floating:
        return np.full(dims, b"" if dtype.kind == "O" else 1, dtype)
    rng = np.random.default_rng([seed, zlib.crc32(variable.name.encode())])
    if len(dims) < 2:
        return np.asarray(rng.uniform(0.25, 1, dims)).astype(dtype)
    return (rng.standard_normal(dims) / math.sqrt(math.prod(dims[:-1]) or 1)).astype(dtype)
