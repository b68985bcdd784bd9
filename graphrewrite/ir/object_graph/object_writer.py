"""Adds objects to a SavedObjectGraph: signatures, methods, and the functions behind them."""

from __future__ import annotations

import copy
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.ir.core.calls import add_call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import Signature, read_signatures
from graphrewrite.ir.object_graph import objects, structures
from graphrewrite.ir.object_graph.links import Method, SignatureSlot
from graphrewrite.ir.object_graph.subgraph import Subgraph, add_argument
from graphrewrite.ir.saved_model.endpoint_io import parameter_name
from graphrewrite.ir.types.attrs import encode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import legal_name
from graphrewrite.ir.types.shapes import Shape, are_compatible, completed, read_shape, write_shape
from graphrewrite.runtime.schema import Proto


@dataclass(frozen=True)
class Input:
    """One argument of a signature's function."""

    key: str
    parameter: str
    value: Value
    shape: Shape


@dataclass(frozen=True)
class Network:
    """A signature as a function, which takes its inputs and then its captures."""

    inputs: Sequence[Input]
    subgraph: Subgraph
    function: Function


@dataclass(frozen=True)
class Binding:
    """The inputs and outputs of a signature, by position, that a method takes and returns."""

    signature: str
    arguments: Sequence[int]
    results: Sequence[int]


class ObjectWriter:
    """Edits `graph`, which the caller then stores in the model."""

    def __init__(self, model: Module, graph: Proto) -> None:
        self._model, self.graph = model, graph
        self._signatures = read_signatures(model)
        self._functions: dict[bytes, Function] = {}

    def add_container(self, identifier: str = "_generic_user_object") -> int:
        item = self.graph.nodes.add()
        item.user_object.identifier = identifier
        item.user_object.version.producer = item.user_object.version.min_consumer = 1
        return len(self.graph.nodes) - 1

    def add(self, **kind: Any) -> int:
        self.graph.nodes.add(**kind)
        return len(self.graph.nodes) - 1

    def set_child(self, parent: int, name: str, child: int) -> None:
        references = self.graph.nodes[parent].children
        old = next((ref for ref in references if ref.local_name == name), None)
        (old or references.add(local_name=name)).node_id = child

    def add_trace(
        self, function: Function, arguments: Any, results: Any, captures: Sequence[int]
    ) -> str:
        """Lists a function. `arguments` and `results` are nests of specs."""
        trace = self.graph.concrete_functions[function.name]
        trace.bound_inputs[:] = captures
        trace.canonicalized_input_signature.CopyFrom(structures.encode(arguments))
        trace.output_signature.CopyFrom(structures.encode(results))
        return function.name

    def add_function(
        self, function: Function, results: Any, captures: Sequence[int], *, is_bare: bool = False
    ) -> int:
        """A `tf.function`, or else a bare concrete function, that takes positional arguments."""
        arguments = function.arguments[: len(function.arguments) - len(captures)]
        names = [value.node.name for value in arguments]
        specs = tuple(structures.tensor_spec(v.dtype, v.shape, v.node.name) for v in arguments)
        trace = self.add_trace(function, (specs, {}), results, captures)
        spec = structures.function_spec(positional=names)
        if is_bare:
            saved = {"concrete_function_name": trace, "function_spec": spec}
            saved |= {"argument_keywords": names, "allowed_positional_arguments": len(names)}
            return self.add(bare_concrete_function=saved)
        spec.input_signature.CopyFrom(structures.encode(specs))
        return self.add(function={"concrete_functions": [trace], "function_spec": spec})

    def outline(self, key: str, object_of: Callable[[Value], int | None]) -> Network:
        """The network of a signature. Signatures that compute the same get the same function."""
        signature = self._signatures[key]
        inputs = inputs_of(signature)
        target = self._model._signature_targets.get(key)
        subgraph = Subgraph(
            {each.value: each.shape for each in inputs},
            [value for tensor in signature.outputs.values() for value in tensor.values],
            [self._model._graph[target]] if target else [],
            object_of,
        )
        if subgraph.digest not in self._functions:
            name = _function_name(f"signature_{key}")
            self._functions[subgraph.digest] = subgraph.to_function(self._model, name)
        return Network(inputs, subgraph, self._functions[subgraph.digest])

    def set_signature(self, key: str, network: Network) -> None:
        inputs, function = network.inputs, network.function
        if function.name in self.graph.concrete_functions:
            everything = range(len(inputs)), range(len(function.results))
            function = self._wrap(network, f"signature_{key}", *everything)
        for each, argument in zip(inputs, function.arguments, strict=False):
            argument.node._store_attr("_user_specified_name", encode("name", each.key))
        infos = self._model._meta_graph.signature_def[key].outputs  # type: ignore[union-attr]
        specs = {i.parameter: structures.tensor_spec(i.value.dtype, i.shape, i.key) for i in inputs}
        results = {name: structures.spec_of(infos[name], name) for name in infos}
        saved = {
            "concrete_function_name": self.add_trace(
                function, ((), specs), results, list(network.subgraph.captures)
            ),
            "argument_keywords": [each.key for each in inputs],
            "allowed_positional_arguments": int(len(inputs) == 1),
            "function_spec": structures.function_spec(keywords=list(specs)),
        }
        if objects.SIGNATURES not in objects.children(self.graph, 0):
            self.set_child(0, objects.SIGNATURES, self.add_container("signature_map"))
        signature_map = objects.children(self.graph, 0)[objects.SIGNATURES]
        self.set_child(signature_map, key, self.add(bare_concrete_function=saved))

    def set_method(self, name: str, method: Method, binding: Binding, network: Network) -> None:
        """Gives the root a method that keeps the structure of its arguments and results."""
        function = self._wrap(network, name, binding.arguments, binding.results)
        saved, trace = copy.copy(method.saved.function), copy.copy(method.trace)
        saved.concrete_functions[:] = [function.name]
        saved.function_spec.ClearField("jit_compile")  # The network's own calls say so.
        inputs = [network.inputs[index] for index in binding.arguments]
        taken = [(each.value.dtype, each.shape) for each in inputs]
        signature = self._signatures[binding.signature]
        outputs = [(v.dtype, t.shape) for t in signature.outputs.values() for v in t.values]
        _update_specs(saved.function_spec.input_signature, taken)
        _update_specs(trace.canonicalized_input_signature, taken)
        _update_specs(trace.output_signature, [outputs[index] for index in binding.results])
        structure = trace.canonicalized_input_signature, trace.output_signature
        self.add_trace(function, *structure, list(network.subgraph.captures))
        self.set_child(0, name, self.add(function=saved))

    def _wrap(
        self, network: Network, name: str, arguments: Sequence[int], results: Sequence[int]
    ) -> Function:
        """A function that calls the network's, with its inputs and results in another order."""
        inner, wrapper = network.function, self._model.functions.add(_function_name(name))
        order = [*arguments, *range(len(arguments), len(inner.arguments))]
        taken = {
            i: add_argument(wrapper, inner.arguments[i], inner.arguments[i].shape) for i in order
        }
        call = add_call(wrapper, inner, [taken[index] for index in sorted(taken)])
        for index in results:
            wrapper.add_result(wrapper.add("Identity", [call.outputs[index]]).outputs[0])
        wrapper.control_outputs = [call] if inner.is_stateful else []
        return wrapper


def inputs_of(signature: Signature) -> list[Input]:
    """In the order of their Python parameters. A composite input is taken in its parts."""
    found: dict[str, Input] = {}
    for key, tensor in signature.inputs.items():
        parts = [f"_component_{index}" for index in range(len(tensor.values))]
        endings = {"dense": [""], "sparse": ["_indices", "_values", "_dense_shape"]}
        for ending, value in zip(endings.get(tensor.kind, parts), tensor.values, strict=True):
            parameter = parameter_name(key + ending)
            while parameter in found or keyword.iskeyword(parameter) or parameter == "self":
                parameter += "_"
            shape = tensor.shape if tensor.kind == "dense" else value.shape
            found[parameter] = Input(key + ending, parameter, value, shape)
    return [found[parameter] for parameter in sorted(found)]


def bind(method: Method, signatures: Mapping[str, Signature]) -> Binding | None:
    """The signature that a method has become, unless edits have left none like it."""
    # While its own signature is there, another that is like it may lack that one's edits.
    own = method.wirings[0].signature
    for wiring in method.wirings[: 1 if own in signatures else None]:
        for key in [own] if own in signatures else sorted(signatures, key=wiring.signature.__ne__):
            signature, is_own = signatures[key], key == wiring.signature
            inputs = [SignatureSlot(i.key, 0, i.value.name) for i in inputs_of(signature)]
            outputs = [
                SignatureSlot(name, component, value.name)
                for name, tensor in signature.outputs.items()
                for component, value in enumerate(tensor.values)
            ]
            arguments = _positions(wiring.arguments, inputs, by_key=is_own)
            results = _positions(wiring.results, outputs, by_key=is_own)
            if results and arguments is not None and sorted(arguments) == [*range(len(inputs))]:
                return Binding(key, arguments, results)
    return None


def narrows(method: Method, binding: Binding, signature: Signature) -> bool:
    """Whether the signature takes the method's types, but only some of its shapes."""
    inputs = inputs_of(signature)
    specs = _dense_specs(method.trace.canonicalized_input_signature)
    pairs = [(spec, inputs[i]) for spec, i in zip(specs, binding.arguments, strict=False) if spec]
    shapes = [(read_shape(spec.shape), each.shape) for spec, each in pairs]
    return all(spec.dtype == each.value.dtype for spec, each in pairs) and any(
        are_compatible(old, new) and completed(old, by=new) != old for old, new in shapes
    )


def _positions(
    wanted: Sequence[SignatureSlot], slots: Sequence[SignatureSlot], *, by_key: bool
) -> list[int] | None:
    index: dict[object, int] = {slot[:2]: i for i, slot in enumerate(slots)} if by_key else {}
    index |= {slot.tensor: i for i, slot in enumerate(slots)}
    found = [index.get(slot.tensor, index.get(slot[:2], -1)) for slot in wanted]
    return None if -1 in found else found


def _dense_specs(structure: Proto) -> list[Proto | None]:
    """For each tensor its spec, or None if it is a part of a composite."""
    return [
        leaf.tensor_spec_value if leaf.HasField("tensor_spec_value") else None
        for _, leaf in structures.leaves(structure)
        for _ in range(structures.tensor_count(leaf))
    ]


def _update_specs(structure: Proto, types: Sequence[tuple[DType | None, Shape]]) -> None:
    for spec, (dtype, shape) in zip(_dense_specs(structure), types, strict=False):
        if spec is not None:
            spec.dtype = dtype or spec.dtype
            write_shape(shape, spec.shape)


def _function_name(stem: str) -> str:
    return f"__inference_{legal_name(stem).replace('/', '_')}_0"
