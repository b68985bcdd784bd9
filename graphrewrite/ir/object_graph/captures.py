"""Translates between the objects that functions capture and the values of the top graph."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence

from graphrewrite.errors import ModelError
from graphrewrite.ir.core.calls import add_call
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value, is_handle
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.links import Links, init_nodes
from graphrewrite.ir.saved_model.anonymous_tables import NAMED_OPS
from graphrewrite.ir.saved_model.init_op import add_initializers
from graphrewrite.ir.saved_model.resources import (
    ResourceId,
    resource_id,
    resource_of,
    restore_steps,
)
from graphrewrite.ir.saved_model.restore_spec import TABLE_PARTS
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import legal_name, split_tensor_name
from graphrewrite.ir.types.shapes import read_shape
from graphrewrite.runtime.schema import Proto


class Captures:
    """For a model that still has its object graph."""

    def __init__(self, model: Module) -> None:
        self._model, self._top = model, model._graph
        self.graph: Proto = objects.object_graph_of(model)
        self._links: Links = model._object_links
        self._assets = asset_indices(model)

    def object_of(self, value: Value) -> int | None:
        """The object that a value of the top graph stands for."""
        node = value.node
        if node.op == "ReadVariableOp" and node.inputs:
            value = _asset_in(node.inputs[0], self._assets) or value
        if value in self._assets:
            return self._leaves.get(("asset", self._assets[value]))
        if node.op == "Const":
            return self._leaves.get(("constant", node.name))
        resource = resource_of(value) if is_handle(value) else None
        return self.object_of_resource(resource) if resource else None

    def object_of_resource(self, resource: Node) -> int | None:
        found = self._links.captures.get(resource_id(resource))
        return self._inferred.get(resource_id(resource)) if found is None else found

    @functools.cached_property
    def handles(self) -> dict[Value, int]:
        """The handles that the top graph makes, with their objects. Captured ones come last."""
        made = {v: r for node in self._top for v in node.outputs if (r := new_resource(v))}
        ordered = sorted(made, key=lambda value: resource_id(made[value]) in self._links.captures)
        found = {value: self.object_of_resource(made[value]) for value in ordered}
        return {value: object_id for value, object_id in found.items() if object_id is not None}

    def call(self, trace: str, inputs: Sequence[Value], *, name: str) -> Node:
        """Adds a call of a concrete function to the top graph, with all that it captures."""
        function = self._model.functions[trace]
        bound = map(self._value_of, self.graph.concrete_functions[trace].bound_inputs)
        return add_call(self._top, function, [*inputs, *bound], name=legal_name(name))

    @functools.cached_property
    def _values(self) -> dict[int, Value]:
        return {object_id: value for value, object_id in self.handles.items()}

    def _value_of(self, object_id: int) -> Value:
        if object_id in self._values:
            return self._values[object_id]
        item = self.graph.nodes[object_id]
        kind = item.WhichOneof("kind")
        creators = objects.traces(self.graph, self._child(object_id, "_create_resource"))
        if kind == "constant":
            return self._top.value(item.constant.operation)
        if kind == "asset":
            return self._asset_path(item.asset.asset_file_def_index)
        if kind == "variable":
            handle = self._add_variable(item.variable, object_id)
        elif creators:
            handle = self.call(creators[0], [], name=f"object_{object_id}").outputs[0]
        else:
            raise ModelError(f"The function captures a {kind}, which the top graph cannot hold.")
        self._adopt(handle, object_id)
        return handle

    def _child(self, object_id: int, name: str) -> int:
        return objects.children(self.graph, object_id).get(name, -1)

    def _add_variable(self, saved: Proto, object_id: int) -> Value:
        name = legal_name(f"{saved.name}/object_{object_id}")
        attrs = {"dtype": DType(saved.dtype), "shape": read_shape(saved.shape), "shared_name": name}
        return self._top.add("VarHandleOp", name=name, attrs=attrs).outputs[0]

    def _adopt(self, handle: Value, object_id: int) -> None:
        """Ties a new handle to its object, and has the init op set it up as the object does."""
        self._values[object_id], self.handles[handle] = handle, object_id
        if resource := resource_of(handle):
            self._set_links(captures={**self._links.captures, resource_id(resource): object_id})
        for trace in objects.traces(self.graph, self._child(object_id, "_initialize"))[:1]:
            add_initializers(self._model, [self.call(trace, [], name=f"{handle.node.name}/init")])
            self._set_links(init_nodes=init_nodes(self._model))

    def _set_links(self, **changes: object) -> None:
        self._model._object_links = self._links = dataclasses.replace(self._links, **changes)  # type: ignore[arg-type]

    def _asset_path(self, index: int) -> Value:
        """A loader feeds the path only to the init op, which keeps it in a variable."""
        for path in (value for value, found in self._assets.items() if found == index):
            for assign in (node for node in path.consumers if node.op == "AssignVariableOp"):
                attrs = {"dtype": DType.STRING}
                return self._top.add("ReadVariableOp", assign.inputs[:1], attrs=attrs).outputs[0]
        raise ModelError(f"The top graph does not keep the path of asset number {index}.")

    @functools.cached_property
    def _leaves(self) -> dict[tuple[str, str | int], int]:
        found: dict[tuple[str, str | int], int] = {}
        for object_id, item in enumerate(self.graph.nodes):
            if item.HasField("constant"):
                found["constant", item.constant.operation] = object_id
            elif item.HasField("asset"):
                found["asset", item.asset.asset_file_def_index] = object_id
        return found

    @functools.cached_property
    def _inferred(self) -> dict[ResourceId, int]:
        """For handles that no call of the loaded model passed: by name, or by checkpoint key."""
        found: dict[ResourceId, int] = {}
        names = Counter(item.variable.name for item in self.graph.nodes)
        types = {
            resource_id(node): (node.attrs.get("dtype"), node.attrs.get("shape"))
            for node in self._top.find("VarHandleOp")
        }
        for object_id, item in enumerate(self.graph.nodes):
            saved, named = item.variable, ResourceId("", item.variable.name)
            # The exporter also makes variables of its own, under the default name.
            is_unique = names[saved.name] == 1 and saved.name != "Variable"
            if is_unique and types.get(named) == (saved.dtype, read_shape(saved.shape)):
                found[named] = object_id
            for trace in objects.traces(self.graph, self._child(object_id, "_create_resource")):
                results = (
                    self._model.functions[trace].results if trace in self._model.functions else ()
                )
                found |= {
                    resource_id(r): object_id for r in filter(None, map(resource_of, results))
                }
        keys = objects.checkpoint_keys(self._model)
        owners = {key: object_id for object_id in keys for key in keys[object_id].values()}
        for resource, steps in restore_steps(self._model).items():
            specs = [spec for step in steps for spec in step.restored if not spec.part]
            if specs and (key := specs[0].name.removesuffix(TABLE_PARTS[0])) in owners:
                found[resource] = owners[key]
        return found


def new_resource(value: Value) -> Node | None:
    """The node that makes a variable or table, if `value` is the top graph's first handle to it."""
    if value.dtype is not DType.RESOURCE or any(map(is_handle, value.node.inputs)):
        return None
    resource = resource_of(value)
    # Other resources, such as a TensorArray, last for one run.
    is_lasting = resource and ("shared_name" in resource.attrs or resource.op in NAMED_OPS)
    return resource if is_lasting else None


def asset_indices(model: Module) -> dict[Value, int]:
    """The tensors that loaders feed the paths of assets to."""
    graph, meta = model._graph, model._meta_graph
    names = (asset.tensor_info.name for asset in (assets(meta) if meta else ()))
    return {graph.value(n): i for i, n in enumerate(names) if split_tensor_name(n)[0] in graph}


def _asset_in(variable: Value, paths: dict[Value, int]) -> Value | None:
    writers = (node for node in variable.consumers if node.op == "AssignVariableOp" and paths)
    return next((value for node in writers for value in node.inputs[1:] if value in paths), None)
