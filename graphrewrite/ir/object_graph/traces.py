"""The traced functions of an object graph, and signatures that are made from them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from google.protobuf import text_format

from graphrewrite.errors import ModelError, UsageError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.object_graph import objects, structures
from graphrewrite.ir.object_graph.captures import Captures
from graphrewrite.ir.object_graph.carry_over import restore_captured_state
from graphrewrite.ir.saved_model.endpoint_io import IOTensor, parameter_name
from graphrewrite.ir.saved_model.endpoints import publish_signature
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import legal_name
from graphrewrite.ir.types.shapes import Shape, read_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class Trace:
    """One concrete function of a `tf.function`."""

    name: str
    inputs: dict[str, tuple[DType | None, Shape]]
    constants: dict[str, str]
    """The Python values that it was traced for, by argument."""

    @property
    def is_training(self) -> bool:
        return self.constants.get("training") == "True"

    @property
    def type(self) -> Hashable:
        """Equal for traces that differ only in the names of their tensors."""
        return tuple(self.inputs.values()), tuple(self.constants.items())

    def __str__(self) -> str:
        tensors = [f"{key}: {dtype}{shape}" for key, (dtype, shape) in self.inputs.items()]
        return f"({', '.join([*tensors, *(f'{k}={v}' for k, v in self.constants.items())])})"


def traced_functions(model: Module) -> dict[str, list[Trace]]:
    """By their paths of attributes from the root, such as `encoder.__call__`."""
    graph = objects.object_graph_of(model)
    return {
        path: [
            _read_trace(model, graph, object_id, name)
            for name in objects.traces(graph, object_id)
            if name in model.functions
        ]
        for path, object_id in (objects.callables(graph) if graph else ())
    }


def expose_trace(model: Module, trace: Trace, key: str) -> None:
    """Calls a trace in the top graph, and makes that call a signature."""
    captures, graph = Captures(model), model._graph
    if any(dtype is DType.RESOURCE for dtype, _ in trace.inputs.values()):
        raise ModelError("The function takes a variable, which no request can hold.")
    if not model.functions[trace.name].results:
        raise UsageError("The function returns no tensor, and a request needs an output.")
    inputs = {}
    for name, (dtype, shape) in trace.inputs.items():
        attrs = {"dtype": dtype, "shape": shape}
        node = graph.add("Placeholder", name=legal_name(f"{key}_{name}"), attrs=attrs)
        inputs[name] = IOTensor.of(node.outputs[0])
    call = captures.call(trace.name, [tensor.values[0] for tensor in inputs.values()], name=key)
    results = captures.graph.concrete_functions[trace.name].output_signature
    publish_signature(model, key, inputs, _outputs(results, list(call.outputs)))
    restore_captured_state(model)


def _read_trace(model: Module, graph: Proto, object_id: int, name: str) -> Trace:
    item, saved = graph.nodes[object_id], graph.concrete_functions[name]
    spec = (
        item.function if item.HasField("function") else item.bare_concrete_function
    ).function_spec
    parameters = structures.positional_parameters(spec)
    keys: list[str] = []
    constants = {}
    for path, leaf in structures.leaves(saved.canonicalized_input_signature):
        first, *rest = path[1:] or ("input",)
        if isinstance(first, int):
            first = parameters[first] if first < len(parameters) else f"args_{first}"
        # The keys of a dict name its tensors better than the argument does.
        key = "_".join(map(str, rest if rest and isinstance(rest[0], str) else [first, *rest]))
        if not (count := structures.tensor_count(leaf)) and not leaf.HasField("none_value"):
            constants[key] = _python_value(leaf)
        for component in range(count):
            unique = parameter_name(leaf.tensor_spec_value.name or key) + f"_{component}" * bool(
                component
            )
            while unique in keys:
                unique += "_"
            keys.append(unique)
    shapes = [
        read_shape(leaf.tensor_spec_value.shape) if leaf.HasField("tensor_spec_value") else None
        for _, leaf in structures.leaves(saved.canonicalized_input_signature)
        for _ in range(structures.tensor_count(leaf))
    ]
    arguments = zip(keys, shapes, model.functions[name].arguments, strict=False)
    inputs = {key: (v.dtype, v.shape if shape is None else shape) for key, shape, v in arguments}
    return Trace(name, inputs, constants)


def _python_value(leaf: Proto) -> str:
    value = getattr(leaf, leaf.WhichOneof("kind") or "none_value")
    is_message = hasattr(value, "DESCRIPTOR")
    return text_format.MessageToString(value, as_one_line=True) if is_message else repr(value)


def _outputs(structure: Proto, values: list[Value]) -> dict[str, IOTensor]:
    outputs: dict[str, IOTensor] = {}
    for path, leaf in structures.leaves(structure):
        if not (count := structures.tensor_count(leaf)):
            continue
        is_named = any(isinstance(step, str) for step in path)
        key = "_".join(map(str, path)) if is_named else f"output_{len(outputs)}"
        while key in outputs:
            key += "_"
        parts, values = tuple(values[:count]), values[count:]
        if leaf.HasField("tensor_spec_value"):
            outputs[key] = IOTensor(parts, read_shape(leaf.tensor_spec_value.shape))
            continue
        info = schema.TensorInfo()
        info.composite_tensor.type_spec.CopyFrom(leaf.type_spec_value)
        for part in parts:
            component = info.composite_tensor.components.add(name=part.name, dtype=part.dtype)
            component.tensor_shape.unknown_rank = True
        outputs[key] = IOTensor(parts, Shape(), is_dense=False, stored=info)
    return outputs
