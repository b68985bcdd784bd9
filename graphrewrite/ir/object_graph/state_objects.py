"""The objects of a new object graph for the variables, tables, assets and constants on top."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphrewrite import ops
from graphrewrite.errors import EditError
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.object_graph import structures
from graphrewrite.ir.object_graph.captures import asset_indices, new_resource
from graphrewrite.ir.object_graph.object_writer import ObjectWriter
from graphrewrite.ir.object_graph.subgraph import Subgraph
from graphrewrite.ir.saved_model.resources import (
    ResourceId,
    ResourceUse,
    resource_id,
    restore_steps,
)
from graphrewrite.ir.saved_model.restore_spec import TABLE_PARTS, VARIABLE_VALUE, RestoreSpec
from graphrewrite.ir.saved_model.training_state import is_trainable
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, write_shape
from graphrewrite.ir.types.tensors import stored_bytes
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

_SAVEABLE = "table"
_REF_ATTRS = ("dtype", "shape", "container", "shared_name")
_SCALAR = Shape(())
# A function holds a copy of a smaller constant, which Grappler and the kernels can then fold.
_CAPTURED_BYTES = 2**16
_CAPTURED_BYTES_IF_FLAT = 2**10


def is_large_constant(value: Value, *, stays_on_top: bool) -> bool:
    node = value.node
    tensor = value.constant if node.op == "Const" and not node.control_inputs else None
    limit = _CAPTURED_BYTES_IF_FLAT if stays_on_top else _CAPTURED_BYTES
    return tensor is not None and stored_bytes(tensor) > limit


class StateObjects:
    """Makes each object when it is first asked for. An EditError says what none can express."""

    def __init__(self, model: Module, writer: ObjectWriter, *, stays_flat: bool) -> None:
        self._model, self._writer, self._stays_flat = model, writer, stays_flat
        self._steps = restore_steps(model)
        self._assets = asset_indices(model)
        self._ids: dict[Value | ResourceId, int] = {}
        self.variables: list[int] = []
        self.resources: list[int] = []
        self.assets: list[int] = []
        self.checkpoint_keys: dict[int, tuple[str, str]] = {}
        """The name and the key of the attribute that an object is restored from."""

    def object_of(self, value: Value) -> int | None:
        node = value.node
        if node.op in ops.REF_VARIABLES:
            self._track_ref_variable(node)
        resource = new_resource(value)
        key = resource_id(resource) if resource else value
        if key not in self._ids:
            if resource:
                self._ids[key] = self._add_resource(value, resource)
            elif value in self._assets:
                self._ids[key] = self._writer.add(
                    asset={"asset_file_def_index": self._assets[value]}
                )
                self.assets.append(self._ids[key])
            elif is_large_constant(value, stays_on_top=self._stays_flat):
                self._ids[key] = self._writer.add(constant={"operation": node.name})
        return self._ids.get(key)

    def add_initializer(self, nodes: Sequence[Node]) -> None:
        """The loader initializes resources after the restore, so one of them runs the init op."""
        subgraph = Subgraph({}, [], nodes, self.object_of)
        if any(node.op not in ("NoOp", "Identity", "Const") for node in subgraph.nodes):
            function = subgraph.to_function(self._model, "__inference_initializer_0")
            result = _return_one(function)
            initializer = self._writer.add_function(function, result, list(subgraph.captures))
            self._writer.set_child(self._add_handleless_resource(), "_initialize", initializer)

    def check_no_aliases(self) -> None:
        """Python names a variable anew, so a function can no longer reach it by its name."""
        variables = {
            key for key, object_id in self._ids.items() if object_id in self.checkpoint_keys
        }
        for function in self._model.functions.reachable([self._model._graph]):
            for node in function.find("VarHandleOp"):
                if resource_id(node) in variables and node.outputs[0].source not in (
                    r.source for r in function.results
                ):
                    raise EditError(
                        f"the function '{function.name}' names the variable '{node.name}'"
                    )

    def _add_resource(self, handle: Value, resource: Node) -> int:
        if handle.node.control_inputs and handle.node.graph.has_v1_control_flow:
            raise EditError(f"the handle '{handle.node.name}' is made inside TF1 control flow")
        step = self._only_step(resource)
        if step and resource.op == "VarHandleOp":
            return self._add_variable(resource, step.restored[0])
        creator = Subgraph({}, [handle], [], lambda _: None)
        function = creator.to_function(self._model, "__inference_create_resource_0")
        object_id = self._add_with_creator(function)
        if step:
            self._make_table_saveable(object_id, handle, step.restored)
        return object_id

    def _only_step(self, resource: Node) -> ResourceUse | None:
        steps = self._steps.get(resource_id(resource), [])
        values = {
            tuple(spec.value_id(self._model._checkpoint) for spec in s.restored) for s in steps
        }
        if steps and not (steps[0].restored and len(values) == 1):
            raise EditError(f"the saver restores '{resource.name}' with the {steps[0].node.op} op")
        return steps[0] if steps else None

    def _add_variable(self, resource: Node, spec: RestoreSpec) -> int:
        saved = schema.SavedVariable(dtype=spec.dtype, name=resource.name.replace(">", "_"))
        saved.trainable = is_trainable(resource)
        write_shape(resource.attrs.get("shape", Shape()), saved.shape)
        object_id, key = self._writer.add(variable=saved), spec.name
        if spec.part or not key.endswith(VARIABLE_VALUE):
            key = self._copy_entry(spec, resource.name + VARIABLE_VALUE)
        self.variables.append(object_id)
        self.checkpoint_keys[object_id] = "VARIABLE_VALUE", key
        return object_id

    def _copy_entry(self, spec: RestoreSpec, key: str) -> str:
        checkpoint = self._model._checkpoint
        if (tensor := spec.fetch(checkpoint)) is None:
            raise EditError(f"the checkpoint has no {spec.dtype} array '{spec.name}' that fits")
        return checkpoint.add(key, tensor)

    def _add_with_creator(self, creator: Function) -> int:
        object_id = self._writer.add(resource={})
        result = structures.tensor_spec(creator.results[0].dtype, _SCALAR)
        self._writer.set_child(
            object_id, "_create_resource", self._writer.add_function(creator, result, [])
        )
        # In graph mode the loader lists each resource's initializer, and fails on one without.
        self._writer.set_child(object_id, "_initialize", self._idle_initializer)
        self.resources.append(object_id)
        return object_id

    @functools.cached_property
    def _idle_initializer(self) -> int:
        function = self._model.functions.add("__inference_initializer_0")
        return self._writer.add_function(function, _return_one(function), [])

    def _add_handleless_resource(self) -> int:
        creator = self._model.functions.add("__inference_create_resource_0")
        creator.add_result(creator.add_constant(1).outputs[0])
        return self._add_with_creator(creator)

    def _make_table_saveable(
        self, object_id: int, handle: Value, specs: Sequence[RestoreSpec]
    ) -> None:
        key = specs[0].name.removesuffix(TABLE_PARTS[0])
        if [spec.name for spec in specs] != [key + part for part in TABLE_PARTS]:
            raise EditError(f"the table '{handle.node.name}' has unusual keys in the checkpoint")
        save, restore = self._new_saveable(specs)
        attrs = {"Tkeys": specs[0].dtype, "Tvalues": specs[1].dtype}
        export = save.add("LookupTableExportV2", [save.add_argument(handle)], attrs=attrs)
        tensors = restore.arguments
        step = restore.add("LookupTableImportV2", [restore.add_argument(handle), *tensors])
        parts = dict(zip(TABLE_PARTS, export.outputs, strict=True))
        self._set_saveable(object_id, key, parts, step, [object_id])

    def _track_ref_variable(self, variable: Node) -> None:
        """No object can be one. Each function has its own node for it, and they share its name."""
        key = resource_id(variable)
        variable.attrs["shared_name"] = key.name
        if key not in self._ids and (step := self._only_step(variable)):
            self._ids[key] = object_id = self._add_handleless_resource()
            (spec,) = step.restored
            save, restore = self._new_saveable([spec])
            saved, assigned = (
                f.add(
                    variable.op,
                    name=variable.name,
                    attrs={n: variable.attrs[n] for n in _REF_ATTRS},
                )
                for f in (save, restore)
            )
            value = _read_if_initialized(saved)
            attrs = {"validate_shape": False}
            assign = restore.add("Assign", [*assigned.outputs, *restore.arguments], attrs=attrs)
            name = self._copy_entry(spec, variable.name) if spec.part else spec.name
            self._set_saveable(object_id, name, {"": value}, assign, [])

    def _new_saveable(self, specs: Sequence[RestoreSpec]) -> tuple[Function, Function]:
        """A function that takes a checkpoint key, and one that takes the restored tensors."""
        graph, functions = self._model._graph, self._model.functions
        save, restore = functions.add("__inference_save_0"), functions.add("__inference_restore_0")
        types = [(save, DType.STRING, _SCALAR), *((restore, spec.dtype, Shape()) for spec in specs)]
        for function, dtype, shape in types:
            like = graph.add("Placeholder", attrs={"dtype": dtype, "shape": shape})
            function.add_argument(like.outputs[0], name="key" if function is save else "tensor")
            graph.remove(like)
        return save, restore

    def _set_saveable(
        self, object_id: int, key: str, parts: dict[str, Value], step: Node, captures: list[int]
    ) -> None:
        """`parts` are the saved tensors, by the endings of their keys, and `step` restores them."""
        save, restore = next(iter(parts.values())).node.graph, step.graph
        assert isinstance(save, Function) and isinstance(restore, Function)
        text, results = structures.tensor_spec(DType.STRING, _SCALAR), []
        for ending, value in parts.items():
            name = save.add("StringJoin", [save.arguments[0], *save.add_constant(ending).outputs])
            for result in (*name.outputs, *save.add_constant("").outputs, value):
                save.add_result(result)
            tensor = structures.tensor_spec(value.dtype, Shape())
            results.append({"name": text, "slice_spec": text, "tensor": tensor})
        save.is_stateful = True
        restore.control_outputs = [step]
        restore.is_stateful = True
        save_id = self._writer.add_function(save, results, captures, is_bare=True)
        restore_id = self._writer.add_function(
            restore, _return_one(restore), captures, is_bare=True
        )
        saveable = self._writer.graph.nodes[object_id].saveable_objects[_SAVEABLE]
        saveable.save_function, saveable.restore_function = save_id, restore_id
        self.checkpoint_keys[object_id] = _SAVEABLE, key


def _read_if_initialized(variable: Node) -> Value:
    """The loader calls a save function before it restores anything, just to learn the keys."""
    b = Builder(variable)
    is_initialized = b.IsVariableInitialized(variable.outputs[0])
    _, value = b.RefSwitch(variable.outputs[0], is_initialized)
    empty, _ = b.Switch(b.constant([], variable.attrs["dtype"]), is_initialized)
    return b.Merge([empty, b.Identity(value)])[0]


def _return_one(function: Function) -> Proto:
    """Python runs a function's effects only by way of a result. Gives the spec of that."""
    one = function.add_constant(1)
    done = function.add("Identity", one.outputs, control_inputs=function.control_outputs)
    function.add_result(done.outputs[0])
    return structures.tensor_spec(DType.INT32, _SCALAR)
