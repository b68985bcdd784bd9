"""A model's variables, with their values in the checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrewrite import ops
from graphrewrite.errors import EditError, ModelError
from graphrewrite.ir.core.literals import as_tensor
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.object_graph.captures import Captures
from graphrewrite.ir.saved_model.resources import (
    ResourceId,
    resource_id,
    resource_of,
    restore_steps,
)
from graphrewrite.ir.saved_model.restore_spec import RestoreSpec
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Array, Tensor


class Variable:
    """A variable's stored value. Get one from `Model.variables`."""

    def __init__(self, model: Module, name: str, specs: Sequence[RestoreSpec]) -> None:
        self._model, self._name = model, name
        self._specs, self._spec = specs, specs[0]  # Keras 2 stores some variables twice.

    def __repr__(self) -> str:
        return f"<Variable {self._name}: {self.dtype}{Shape(self.shape)}>"

    @property
    def name(self) -> str:
        """The name that TensorFlow gave it, such as `dense/kernel`."""
        return self._name

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stored value."""
        return self._tensor().shape

    def numpy(self) -> Array:
        """Reads the value. Changing the array changes nothing; call `assign`."""
        return np.array(self._tensor().numpy())

    def assign(self, array: Any) -> None:
        """Sets the value that the writer stores. It keeps the shape, and is cast to the dtype."""
        scratch, checkpoint, spec = self._model._scratch, self._model._checkpoint, self._spec
        tensor = as_tensor(array, self.dtype, scratch)
        if (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            given = f"{tensor.dtype}{Shape(tensor.shape)}"
            raise EditError(f"'{self._name}' is {self.dtype}{Shape(self.shape)}, and not {given}")
        if spec.part:
            whole = np.array(checkpoint[spec.name].numpy())
            whole[spec.index_in(checkpoint[spec.name])] = tensor.numpy()
            tensor = scratch.hold(whole)
        for each in self._specs:
            checkpoint.replace(each.name, tensor)

    def _tensor(self) -> Tensor:
        if (tensor := self._spec.fetch(self._model._checkpoint)) is None:
            raise ModelError(f"The model no longer has the variable '{self._name}'.")
        return tensor


def restore_specs_of(variable: Variable) -> Sequence[RestoreSpec]:
    return variable._specs


def find_variables(model: Module) -> dict[str, Variable]:
    """Of several handles for one entry, the one that functions capture gives the name."""
    owners: dict[RestoreSpec, Node] = {}
    for steps in restore_steps(model).values():
        for step in steps:
            if step.resource.op in ops.VARIABLES and step.restored:
                owners.setdefault(step.restored[0], step.resource)
    keys = objects.checkpoint_keys(model) if objects.object_graph_of(model) else {}
    for handle, object_id in Captures(model).handles.items() if keys else ():
        resource, key = resource_of(handle), keys.get(object_id, {}).get("VARIABLE_VALUE")
        if key and resource and resource.op == "VarHandleOp":
            owners[RestoreSpec.whole(key, resource.attrs["dtype"])] = resource
    specs: dict[tuple[str, ResourceId], list[RestoreSpec]] = {}
    for spec, node in owners.items():
        if spec.fetch(model._checkpoint) is not None:
            specs.setdefault((_name(node), resource_id(node)), []).append(spec)
    found: dict[str, Variable] = {}
    for (name, _), entries in sorted(specs.items()):
        while name in found:  # Containers keep equal names apart.
            name += "_"
        found[name] = Variable(model, name, entries)
    return found


def _name(variable: Node) -> str:
    name = resource_id(variable).name
    return variable.name if name in ("", ops.ANONYMOUS_VARIABLE) else name
