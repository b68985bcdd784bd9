"""Edits to how a model is called: its signatures, and its declared inputs and outputs."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from graphrewrite.errors import EditError, UsageError, suggestion
from graphrewrite.ir.core.holds import Hold, Holder
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value, check_values, top_spelling
from graphrewrite.ir.metadata.name_table import editing_metadata
from graphrewrite.ir.metadata.signatures import (
    INTERNAL_PREFIX,
    Signature,
    SignatureTensor,
    read_signatures,
)
from graphrewrite.ir.saved_model import signature_functions
from graphrewrite.ir.saved_model.endpoint_io import EndpointIO, IOTensor
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.ir.types.names import NODE_NAME
from graphrewrite.ir.types.shapes import write_shape
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

PREDICT = "tensorflow/serving/predict"

Tensors: TypeAlias = Mapping[str, Value | SignatureTensor]


class Endpoint(abc.ABC):
    """One way to call a model. Edit `top`, and then call `write_endpoints`."""

    def __init__(self, top: EndpointIO, *, key: str | None = None, method_name: str = "") -> None:
        self.top = top
        self.key = key  # A signature's.
        self.method_name = method_name
        self.targets: tuple[Node, ...] = ()  # What a signature without outputs runs.

    def key_for(self, name: str) -> str:
        """The key that a user means by `name`."""
        return name

    def _arrange(self) -> None:  # noqa: B027
        """Edits the graph to suit `top`."""

    @abc.abstractmethod
    def _publish(self) -> None:
        """Edits the metadata, inside `editing_metadata`."""


class SignatureEndpoint(Endpoint):
    key: str

    def __init__(self, model: Module, key: str, signature: Signature) -> None:
        self._model = model
        assert model._meta_graph is not None
        self._meta_graph: Proto = model._meta_graph
        stored = schema.SignatureDef()
        stored.CopyFrom(self._meta_graph.signature_def[key])
        inputs = _terminals(signature.inputs, stored.inputs)
        for name in inputs.keys() & set(stored.defaults):
            inputs[name].default = stored.defaults[name]
        top = EndpointIO(model.graph, inputs, _terminals(signature.outputs, stored.outputs))
        super().__init__(top, key=key, method_name=signature.method_name)
        if target := model._signature_targets.get(key):
            self.targets = (model.graph[target],)

    def __str__(self) -> str:
        return f"the signature '{self.key}'"

    def _publish(self) -> None:
        _write(self._meta_graph.signature_def[self.key], self.top.inputs, self.top.outputs)


class DeclaredEndpoint(Endpoint):
    """The inputs and outputs besides signatures. A key is its tensor's name, also when it is new.

    A node that is run for its effect is among the outputs, with a tensor that does not exist.
    """

    def __init__(self, model: Module) -> None:
        outputs = [*model.outputs, *(node._output(0) for node in model.targets)]
        super().__init__(EndpointIO(model.graph, _by_name(model.inputs), _by_name(outputs)))
        self._model = model
        self._targets = set(model.targets)

    def __str__(self) -> str:
        return "the graph"

    def key_for(self, name: str) -> str:
        return name.removesuffix(":0")

    def _plan_names(self) -> dict[Node, str]:
        """The nodes to rename. Any other output whose key is new needs an Identity."""
        graph, inputs, outputs = self.top.graph, self.top.inputs, self.top.outputs
        renamed = {}
        for key, value in _misnamed(inputs):
            if obstacle := self._obstacle_to_renaming(value):
                raise UsageError(
                    f"The input '{top_spelling(value)}' cannot be renamed: {obstacle}."
                )
            renamed[value.node] = key
        claimed = {value.node for value in self.top.input_values}
        claimed.update(
            t.values[0].node for k, t in outputs.items() if k == top_spelling(t.values[0])
        )
        for key, value in _misnamed(outputs):
            obstacle = self._obstacle_to_renaming(value)
            if not obstacle and value.node not in claimed:
                renamed.setdefault(value.node, key)
            elif value.node in self._targets:
                raise UsageError(f"'{value.node.name}' cannot be renamed: {obstacle}.")
        for key, _ in (*_misnamed(inputs), *_misnamed(outputs)):
            if not NODE_NAME.fullmatch(key):
                raise UsageError(f"'{key}' is not a legal name for a node.")
            if key in graph and graph[key] not in renamed:
                raise UsageError(f"The graph already has a node named '{key}'.")
        return renamed

    def _obstacle_to_renaming(self, value: Value) -> str | None:
        node = value.node
        if len(node.outputs) > 1:
            return "its node has other outputs too"
        declared = (Holder.DECLARED_INPUTS, Holder.DECLARED_OUTPUTS)
        pins = (ref for ref in node._references() if ref.hold is Hold.PIN)
        return next((f"{ref.role} names it" for ref in pins if ref.holder not in declared), None)

    def _arrange(self) -> None:
        graph, renamed = self.top.graph, self._plan_names()
        for node in renamed:  # In two steps, so that two nodes can swap names.
            graph._set_name(node, graph.unique_name(f"{node.name}/renaming"))
        for node, name in renamed.items():
            graph._set_name(node, name)
        for key, value in _misnamed(self.top.outputs):
            self.top.outputs[key].values = graph.add("Identity", [value], name=key).outputs[:1]

    def _publish(self) -> None:
        interface = self._model._declared_io
        interface.inputs = [value.name for value in self.top.input_values]
        interface.outputs = [
            value.node.name if value.node in self._targets else value.name
            for value in self.top.output_values
        ]


def endpoints_of(model: Module) -> list[Endpoint]:
    """The signatures, and the declared inputs and outputs if there are any or nothing else."""
    found: list[Endpoint] = [
        SignatureEndpoint(model, *item) for item in read_signatures(model).items()
    ]
    if not found or model.inputs or model.outputs or model.targets:
        found.append(DeclaredEndpoint(model))
    return found


def find_endpoint(model: Module, key: str) -> Endpoint:
    """The signature with a key. The default key also finds a model's only way to be called."""
    endpoints = endpoints_of(model)
    keys = [endpoint.key for endpoint in endpoints if endpoint.key]
    if key in keys:
        return endpoints[keys.index(key)]
    if key != DEFAULT_SIGNATURE or len(keys) > 1:
        hint = suggestion(key, keys) or f" The model has {', '.join(keys) or 'none'}."
        raise UsageError(f"There is no signature '{key}'.{hint}")
    if not endpoints[0].top.outputs:
        raise UsageError("The model has no signature. Give it one with add_signature.")
    return endpoints[0]


def write_endpoints(model: Module, endpoints: Iterable[Endpoint]) -> None:
    """Makes the edits to endpoints part of the model. They are of no use afterwards."""
    edited = list(endpoints)
    for endpoint in reversed(edited):  # Only the declared one can refuse, so it goes first.
        endpoint._arrange()
    if edited:
        with editing_metadata(model):
            for endpoint in edited:
                endpoint._publish()


def rekey_signatures(model: Module, keys: Mapping[str, str | None]) -> None:
    """Renames signatures, all at once; one whose new key is None goes."""
    with editing_metadata(model) as meta_graph:
        signatures = meta_graph.signature_def
        moved = {new: signatures[old].SerializeToString() for old, new in keys.items() if new}
        for old in keys:
            del signatures[old]
        for new, serialized in moved.items():
            signatures[new].ParseFromString(serialized)
        signature_functions.rekey_signatures(meta_graph, keys)
        targets = ((keys.get(key, key), name) for key, name in model._signature_targets.items())
        model._signature_targets = {key: name for key, name in targets if key is not None}


def set_interface(model: Module, face: EndpointIO, *, signature: str | None) -> None:
    """Makes `face` the only way to call a model that has no object graph."""
    with editing_metadata(model) as meta_graph:
        interface = model._declared_io
        interface.inputs, interface.outputs = [], []
        if signature is None:
            interface.inputs = [value.name for value in face.input_values]
            interface.outputs = [value.name for value in face.output_values]
            return
        model._signature_targets.clear()
        for key in list(meta_graph.signature_def):
            if not key.startswith(INTERNAL_PREFIX):
                del meta_graph.signature_def[key]
        stored = meta_graph.signature_def[signature]
        stored.method_name = PREDICT
        _write(stored, face.inputs, face.outputs)


def set_signature(model: Module, key: str, inputs: Tensors, outputs: Tensors) -> None:
    old = read_signatures(model)
    known = [SignatureEndpoint(model, k, old[k]).top for k in sorted(old, key=lambda k: k == key)]
    stored = {t.values: t for io in known for t in (*io.outputs.values(), *io.inputs.values())}
    publish_signature(model, key, *(_io_tensors(model, side, stored) for side in (inputs, outputs)))


def publish_signature(
    model: Module, key: str, inputs: Mapping[str, IOTensor], outputs: Mapping[str, IOTensor]
) -> None:
    if model._meta_graph is None:
        raise EditError("a GraphDef has no signatures; load it with `inputs=` and `outputs=`")
    if not isinstance(key, str) or not key or key.startswith(INTERNAL_PREFIX):
        raise EditError(f"{key!r} cannot be the key of a signature")
    fed = [value for tensor in inputs.values() for value in tensor.values]
    if len(set(fed)) < len(fed):
        raise EditError(f"two inputs of the signature '{key}' are the same tensor")
    if not outputs:
        raise EditError(f"the signature '{key}' needs an output")
    with editing_metadata(model) as meta:
        model._signature_targets.pop(key, None)
        signature = meta.signature_def[key]
        signature.method_name = signature.method_name or PREDICT
        _write(signature, inputs, outputs)


def remove_signature(model: Module, key: str) -> None:
    if key not in (keys := read_signatures(model)):
        raise EditError(f"there is no signature '{key}'.{suggestion(key, keys)}")
    rekey_signatures(model, {key: None})


def _io_tensors(
    model: Module, given: Tensors, stored: Mapping[tuple[Value, ...], IOTensor]
) -> dict[str, IOTensor]:
    """A tensor that some signature already has keeps the shape that it declares."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) and key for key in given):
        raise EditError("a signature's inputs and outputs are dicts from keys to values")
    tensors = {}
    for key, tensor in given.items():
        values = tensor.values if isinstance(tensor, SignatureTensor) else (tensor,)
        check_values(values)
        model._graph._check_members(*(value.node for value in values))
        if values not in stored and len(values) != 1:
            raise EditError(f"no signature describes the composite tensor '{key}' any longer")
        tensors[key] = stored.get(values) or IOTensor.of(values[0])
    return tensors


def _terminals(tensors: Mapping[str, SignatureTensor], infos: Proto) -> dict[str, IOTensor]:
    return {
        key: IOTensor(t.values, t.shape, t.kind == "dense", stored=infos[key])
        for key, t in tensors.items()
    }


def _by_name(values: Iterable[Value]) -> dict[str, IOTensor]:
    return {top_spelling(value): IOTensor.of(value) for value in values}


def _misnamed(terminals: Mapping[str, IOTensor]) -> list[tuple[str, Value]]:
    pairs = ((key, terminal.values[0]) for key, terminal in terminals.items())
    return [(key, value) for key, value in pairs if key != top_spelling(value)]


def _write(
    signature: Proto, inputs: Mapping[str, IOTensor], outputs: Mapping[str, IOTensor]
) -> None:
    _describe(inputs, signature.inputs)
    _describe(outputs, signature.outputs)
    signature.defaults.clear()
    for key, tensor in inputs.items():
        if tensor.default is not None:
            signature.defaults[key].CopyFrom(tensor.default)


def _describe(terminals: Mapping[str, IOTensor], infos: Proto) -> None:
    infos.clear()
    for key, terminal in terminals.items():
        info = infos[key]
        info.CopyFrom(terminal.stored or schema.TensorInfo())
        if not terminal.is_dense:
            continue
        (value,) = terminal.values
        if info.name != value.node.name or value.index:
            info.name = value.name
        info.dtype = info.dtype or value.dtype or 0
        if info.HasField("tensor_shape") or terminal.shape.dims is not None or not terminal.stored:
            write_shape(terminal.shape, info.tensor_shape)
