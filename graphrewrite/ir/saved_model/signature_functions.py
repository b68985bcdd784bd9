"""The signatures as `tf.saved_model.load` sees them: functions that the object graph holds.

Such a wrapper takes the inputs in the order of their keys and then its captures, and returns the
outputs in the order of their keys. No object is ever renumbered: other files refer to them.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphrewrite.errors import EditError
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.saved_model.endpoint_io import EndpointIO, IOTensor, parameter_name
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.shapes import read_shape, write_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto


class SignatureFunction:
    """The function behind one signature. Refuses one that is not laid out as described above."""

    def __init__(self, model: Module, entry: Proto, top: EndpointIO) -> None:
        self._objects = model._meta_graph.object_graph_def  # type: ignore[union-attr]
        self._entry = entry
        name = self._object.bare_concrete_function.concrete_function_name if self._exists else ""
        if name not in model.functions or name not in self._objects.concrete_functions:
            raise EditError("it is not a concrete function")
        self.function = model.functions[name]
        self._saved = self._objects.concrete_functions[name]
        self._component_counts = {key: len(t.values) for key, t in top.outputs.items()}
        self._parameters = self._read_parameters()
        if set(self._parameters) != set(top.inputs):
            raise EditError("its inputs are not those of the SignatureDef")
        returns_all = len(self.function.results) == len(top.output_values)
        if (
            set(self._saved.output_signature.dict_value.fields) != set(top.outputs)
            or not returns_all
        ):
            raise EditError("its outputs are not those of the SignatureDef")

    def open(self) -> EndpointIO:
        """A face on a copy of the function, which nothing else uses."""
        return self._face_on(self.function.model.functions.copy(self.function))

    def twins_of(self, top: EndpointIO) -> dict[Value, Value]:
        """For each input and output of the top graph's face, the function's own."""
        face = self._face_on(self.function)
        return {
            theirs: ours
            for side, other in ((face.inputs, top.inputs), (face.outputs, top.outputs))
            for key, terminal in side.items()
            for ours, theirs in zip(terminal.values, other[key].values, strict=False)
        }

    def _face_on(self, function: Function) -> EndpointIO:
        face = EndpointIO(function)
        for (key, parameter), value in zip(
            self._parameters.items(), function.arguments, strict=False
        ):
            face.inputs[key] = _terminal(key, self._input_specs[parameter], (value,))
        results, start = function.results, 0
        for key, spec in sorted(self._saved.output_signature.dict_value.fields.items()):
            end = start + self._component_counts[key]
            face.outputs[key], start = _terminal(key, spec, results[start:end]), end
        return face

    def arrange(self, face: EndpointIO) -> None:
        """Gives the copy the arguments and results that its face now has."""
        function = face.graph
        assert isinstance(function, Function)
        keys = self._in_argument_order(face)
        wanted = [face.inputs[key].values[0] for key in keys]
        for key, value in zip(keys, wanted, strict=True):
            value.node._store_attr("_user_specified_name", encode("name", key))
        old = function.arguments[: len(self._parameters)]
        function._remove_arguments(
            {index for index, value in enumerate(old) if value not in wanted}
        )
        _reorder_leading_arguments(function, wanted)
        function._remove_results(range(len(function.results)))
        for key in sorted(face.outputs):
            for value in face.outputs[key].values:
                function._append_result(value)

    def publish(self, face: EndpointIO) -> None:
        """Puts the arranged copy into the object graph, inside `editing_metadata`."""
        saved = self._objects.concrete_functions[face.graph.name]
        saved.CopyFrom(self._saved)
        keys = self._in_argument_order(face)
        inputs = saved.canonicalized_input_signature.tuple_value.values[1].dict_value.fields
        inputs.clear()
        for key in keys:
            _describe(key, face.inputs[key], inputs[self._parameter(key, face)])
        outputs = saved.output_signature.dict_value.fields
        outputs.clear()
        for key, terminal in face.outputs.items():
            _describe(key, terminal, outputs[key])

        if _reference_count(self._objects, self._entry.node_id) > 1:
            self._objects.nodes.append(self._object)
            self._entry.node_id = len(self._objects.nodes) - 1
        bare = self._object.bare_concrete_function
        bare.concrete_function_name = face.graph.name
        bare.argument_keywords[:] = keys
        bare.allowed_positional_arguments = int(len(keys) == 1)
        for pair in bare.function_spec.fullargspec.named_tuple_value.values:
            if pair.key == "kwonlyargs" and (listed := pair.value.list_value.values):
                del listed[:]
                for key in keys:
                    listed.add(string_value=self._parameter(key, face))
        _forget_if_unused(self._objects, self.function.name)

    @property
    def _exists(self) -> bool:
        return 0 <= self._entry.node_id < len(self._objects.nodes)

    @property
    def _object(self) -> Proto:
        return self._objects.nodes[self._entry.node_id]

    @property
    def _input_specs(self) -> Mapping[str, Proto]:
        parts = self._saved.canonicalized_input_signature.tuple_value.values
        if len(parts) != 2 or parts[0].tuple_value.values:
            raise EditError("it has positional parameters")
        return parts[1].dict_value.fields

    def _read_parameters(self) -> dict[str, str]:
        """The parameter for each input key, in the order of the arguments."""
        specs = self._input_specs
        parameters = {specs[name].tensor_spec_value.name or name: name for name in sorted(specs)}
        keywords = self._object.bare_concrete_function.argument_keywords
        is_complete = len(specs) + len(self._saved.bound_inputs) == len(self.function.arguments)
        if not is_complete or list(map(_loosely, keywords)) != list(map(_loosely, parameters)):
            raise EditError("its keywords and its arguments do not match")
        return parameters

    def _parameter(self, key: str, face: EndpointIO) -> str:
        is_old = face.inputs[key].stored_key == key
        return self._parameters[key] if is_old else parameter_name(key)

    def _in_argument_order(self, face: EndpointIO) -> list[str]:
        return sorted(face.inputs, key=lambda key: self._parameter(key, face))


def signature_entries(meta_graph: Proto) -> dict[str, Proto]:
    """The references from the object graph's signature map to its functions, by key."""
    return {entry.local_name: entry for entry in _children_of_map(meta_graph.object_graph_def)}


def rekey_signatures(meta_graph: Proto, keys: Mapping[str, str | None]) -> None:
    """Renames entries of the signature map; one whose new key is None goes."""
    objects = meta_graph.object_graph_def
    entries = _children_of_map(objects)
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if (key := keys.get(entry.local_name, entry.local_name)) is not None:
            entry.local_name = key
            continue
        node_id = entry.node_id
        del entries[index]
        if 0 <= node_id < len(objects.nodes) and not _reference_count(objects, node_id):
            item = objects.nodes[node_id]
            name = item.bare_concrete_function.concrete_function_name
            item.Clear()
            item.user_object.identifier = "_generic_user_object"
            item.user_object.version.producer = item.user_object.version.min_consumer = 1
            _forget_if_unused(objects, name)


def _children_of_map(objects: Proto) -> Proto:
    for child in objects.nodes[0].children if objects.nodes else ():
        if child.local_name == "signatures" and 0 <= child.node_id < len(objects.nodes):
            return objects.nodes[child.node_id].children
    return []


def _reference_count(objects: Proto, node_id: int) -> int:
    references = (ref for item in objects.nodes for ref in (*item.children, *item.dependencies))
    return sum(reference.node_id == node_id for reference in references)


def _forget_if_unused(objects: Proto, name: str) -> None:
    for item in objects.nodes:
        others = (
            item.bare_concrete_function.concrete_function_name,
            item.captured_tensor.concrete_function,
        )
        if name in others or name in item.function.concrete_functions:
            return
    objects.concrete_functions.pop(name, None)


def _loosely(key: str) -> str:
    """Some versions of TensorFlow store a keyword as its parameter, and some in lower case."""
    return parameter_name(key).lower()


def _terminal(key: str, spec: Proto, values: tuple[Value, ...]) -> IOTensor:
    shape, is_dense = read_shape(spec.tensor_spec_value.shape), spec.HasField("tensor_spec_value")
    return IOTensor(values, shape, is_dense, stored_key=key, stored=spec)


def _describe(key: str, terminal: IOTensor, spec: Proto) -> None:
    spec.CopyFrom(terminal.stored or schema.StructuredValue())
    if terminal.is_dense:
        dense = spec.tensor_spec_value
        dense.dtype = terminal.values[0].dtype or dense.dtype
        if key != terminal.stored_key:
            dense.name = key
        write_shape(terminal.shape, dense.shape)


def _reorder_leading_arguments(function: Function, leading: list[Value]) -> None:
    definitions = function._proto.signature.input_arg
    moved = [definitions[value.node.attrs["index"]].SerializeToString() for value in leading]
    for index, (value, definition) in enumerate(zip(leading, moved, strict=True)):
        definitions[index].ParseFromString(definition)
        function._arguments[index] = value.node
        value.node._proto.attr["index"].i = index
        function._write_argument_attrs(index, value.node)
    function._signature_changed()
