"""Every name of a node or function that a model holds outside its edge lists."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from graphrewrite.ir.core.holds import Hold, Holder
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node, Reference
from graphrewrite.ir.metadata import collection_defs
from graphrewrite.ir.types.names import split_tensor_name
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

INIT_SIGNATURE = "__saved_model_init_op"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
ASSET_COLLECTION = "saved_model_assets"
ASSET_PATHS = "asset_filepaths"
_TENSOR_NAME = re.compile(rb"[A-Za-z0-9.][A-Za-z0-9_./>-]{0,1000}:[0-9]{1,4}")


class NameTable:
    """Ties the names in a model's metadata to nodes, and writes back those that followed edits."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._followed: dict[tuple[str, str, Hold], list[Reference]] = {}
        self._siblings: dict[Reference, list[Reference]] = {}
        self.object_graph_functions: list[str] = []
        self.captured_tensors: dict[str, list[str]] = {}

    def scan(self) -> None:
        model = self._model
        self._followed, self._siblings = {}, {}
        self.object_graph_functions, self.captured_tensors = [], {}
        model._graph._references.clear()
        self._pin(model._declared_io.inputs, Holder.DECLARED_INPUTS, is_fed=True)
        self._pin(model._declared_io.outputs, Holder.DECLARED_OUTPUTS)
        meta = model._meta_graph
        if meta is None:
            return
        for key in sorted(meta.signature_def):
            signature = meta.signature_def[key]
            for infos, is_fed in ((signature.inputs, True), (signature.outputs, False)):
                for name in sorted(infos):
                    self._pin(tensor_names(infos[name]), Holder.SIGNATURE, key, is_fed=is_fed)
        for key, name in model._signature_targets.items():
            self._pin([name], Holder.SIGNATURE, key)
        self._pin_saver(meta.saver_def)
        self._pin((asset.tensor_info.name for asset in assets(meta)), Holder.ASSET, is_fed=True)
        self._scan_object_graph(meta.object_graph_def)
        for key in sorted(meta.collection_def):
            self._scan_collection(key, meta.collection_def[key])

    def flush(self) -> None:
        followed = self._followed.items()
        if all([ref.spelling for ref in refs] == [name] for (_, name, _), refs in followed):
            return
        collections = self._model._meta_graph.collection_def  # type: ignore[union-attr]
        for key in sorted({key for key, _, _ in self._followed}):
            if not collection_defs.walk(
                key, collections[key], functools.partial(self._current, key)
            ):
                del collections[key]
        self.scan()

    def join_contexts(self, node: Node, *, like: Node) -> None:
        """Lists `node` in the TF1 control flow contexts of `like`, which gradients rely on."""
        for reference in like._references() if node.outputs else ():
            if reference.hold is Hold.MEMBER and not self._is_listed(node, reference):
                new = Reference(reference.holder, Hold.MEMBER, node, 0, reference.key)
                node._graph._hold(new, node)
                self._siblings[new] = self._siblings[reference]
                self._siblings[new].append(new)

    def _is_listed(self, node: Node, like: Reference) -> bool:
        listed = self._siblings[like]
        return any(self._siblings.get(reference) is listed for reference in node._references())

    def _current(self, key: str, name: str, hold: Hold) -> list[str]:
        spellings = (reference.spelling for reference in self._followed[key, name, hold])
        return [spelling for spelling in spellings if spelling is not None]

    def _hold(self, name: str, holder: Holder, key: str, hold: Hold, **flags: bool) -> Reference:
        graph = self._model._graph
        node_name, index = split_tensor_name(name)
        reference = Reference(holder, hold, None, index, key, **flags)
        graph._hold(reference, graph._resolve_name(node_name))
        return reference

    def _pin(self, names: Iterable[str], holder: Holder, key: str = "", **flags: bool) -> None:
        for name in filter(None, names):
            self._hold(name.removeprefix("^"), holder, key, Hold.PIN, **flags)

    def _pin_saver(self, saver: Proto) -> None:
        self._pin([saver.filename_tensor_name], Holder.SAVER, is_fed=True)
        self._pin([saver.save_tensor_name, saver.restore_op_name], Holder.SAVER)

    def _scan_object_graph(self, objects: Proto) -> None:
        functions = sorted(objects.concrete_functions)
        for item in objects.nodes:
            match item.WhichOneof("kind"):
                case "constant":
                    self._pin([item.constant.operation], Holder.OBJECT_GRAPH, needs_const=True)
                case "function":
                    functions += item.function.concrete_functions
                case "bare_concrete_function":
                    functions.append(item.bare_concrete_function.concrete_function_name)
                case "captured_tensor":
                    tensor = item.captured_tensor
                    functions.append(tensor.concrete_function)
                    self.captured_tensors.setdefault(functions[-1], []).append(tensor.name)
        self.object_graph_functions = list(dict.fromkeys(functions))

    def _scan_collection(self, key: str, collection: Proto) -> None:
        def follow(name: str, hold: Hold) -> list[str]:
            if (key, name, hold) not in self._followed:
                reference = self._hold(name, Holder.COLLECTION, key, hold)
                self._siblings[reference] = self._followed[key, name, hold] = [reference]
            return [name]

        if key in (*INIT_COLLECTIONS, "saved_model_train_op", ASSET_PATHS):
            self._pin(collection.node_list.value, Holder.COLLECTION, key, is_fed=key == ASSET_PATHS)
        elif key == "savers":
            for payload in collection.bytes_list.value:
                with contextlib.suppress(DecodeError):
                    self._pin_saver(schema.SaverDef.FromString(payload))
        elif collection_defs.is_bookkeeping(key, collection):
            collection_defs.walk(key, collection, follow)
        elif key != ASSET_COLLECTION:
            self._pin(self._names_in_opaque(collection), Holder.COLLECTION, key, is_fed=True)

    def _names_in_opaque(self, collection: Proto) -> Iterator[str]:
        """What looks like a tensor's name in payloads that only some other library can parse."""
        graph = self._model._graph
        for payload in (
            *collection.bytes_list.value,
            *(a.value for a in collection.any_list.value),
        ):
            for found in _TENSOR_NAME.findall(payload):
                # A tag and a length come before a string, and may pass for its first letters.
                names = (found[skip:].decode() for skip in range(3))
                yield from (name for name in names if split_tensor_name(name)[0] in graph)


def tensor_names(info: Proto) -> list[str]:
    """The tensors that a TensorInfo is made of; a sparse one as indices, values and shape."""
    match info.WhichOneof("encoding"):
        case "coo_sparse":
            coo = info.coo_sparse
            return [coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name]
        case "composite_tensor":
            return [
                name for part in info.composite_tensor.components for name in tensor_names(part)
            ]
    return [info.name]


def assets(meta_graph: Proto) -> list[Proto]:
    """The AssetFileDefs of a MetaGraph, from wherever its version keeps them."""
    found = list(meta_graph.asset_file_def)
    if ASSET_COLLECTION in meta_graph.collection_def:
        for packed in meta_graph.collection_def[ASSET_COLLECTION].any_list.value:
            with contextlib.suppress(DecodeError):
                found.append(schema.AssetFileDef.FromString(packed.value))
    return found


def gather_assets(meta_graph: Proto) -> None:
    """Moves the assets of a TF1 collection to `asset_file_def`. Loaders read only one list."""
    meta_graph.asset_file_def.extend(assets(meta_graph)[len(meta_graph.asset_file_def) :])
    meta_graph.collection_def.pop(ASSET_COLLECTION, None)


@contextlib.contextmanager
def editing_metadata(model: Module) -> Iterator[Proto]:
    """Lends out the MetaGraphDef (None for a bare graph) for edits outside its `graph_def`.

    For the modules of the graph view. Its names are current on entry and are tied to nodes anew
    on exit, as are the model's lists of input and output names. No node may be edited meanwhile.
    """
    model._names.flush()
    before = list(model._names.object_graph_functions)
    yield model._meta_graph
    model._names.scan()
    functions = model._functions
    functions._holders = None
    functions._suspects.update(dict.fromkeys(before))
    for function in functions.values():
        if function._is_indexed:
            function._hold_captured_tensors()
    model._journal.other_changed()
