"""How the top graph of a model stood to its object graph when it was loaded.

Edits soon hide this, so it is recorded at once. It outlives the object graph, and tells the writer
that the model is to have one.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call, plain_call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import Signature, read_signatures
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.saved_model.endpoint_io import parameter_name
from graphrewrite.ir.saved_model.init_op import init_ops
from graphrewrite.ir.saved_model.resources import ResourceId, resource_id, resource_of
from graphrewrite.runtime.schema import Proto

_KERAS_ENDPOINT = "serve"  # TFSMLayer calls it, so it outlasts the signature of its name.


class SignatureSlot(NamedTuple):
    """One tensor of a signature. Edits may change its key or its name, but seldom both."""

    key: str
    component: int
    tensor: str


@dataclass(frozen=True)
class Wiring:
    """The tensors of one signature that the arguments and results of a method are."""

    signature: str
    arguments: tuple[SignatureSlot, ...]
    results: tuple[SignatureSlot, ...]


@dataclass(frozen=True)
class Method:
    """A function of the root that is also the signature of that name, as Keras's endpoints are."""

    saved: Proto  # Its SavedObject.
    trace: Proto  # Its SavedConcreteFunction.
    wirings: tuple[Wiring, ...]


@dataclass(frozen=True)
class Links:
    captures: dict[ResourceId, int]
    """The object that each variable or table of the top graph stands for."""
    methods: dict[str, Method]
    init_nodes: frozenset[str]
    """The init op and its ancestors, when the two graphs last agreed."""
    agreed_at: int = 0
    """The journal's revision at that time."""
    keeps_top_graph_flat: bool = False


def read_links(model: Module) -> Links | None:
    if (graph := objects.object_graph_of(model)) is None:
        return None
    captures = {
        resource_id(resource): object_id
        for node in model._graph.find(*ops.PARTITIONED_CALLS)
        for value, object_id in bound_inputs(node, graph)
        if (resource := resource_of(value))
    }
    return Links(captures, dict(_methods(model, graph)), init_nodes(model))


def init_nodes(model: Module) -> frozenset[str]:
    return frozenset(node.name for node in ancestors(init_ops(model)))


def bound_inputs(node: Node, graph: Proto) -> list[tuple[Value, int]]:
    """The captures that a call passes to a concrete function, each with its object."""
    call = plain_call(node)
    if call is None or call.functions[0].name not in graph.concrete_functions:
        return []
    bound = graph.concrete_functions[call.functions[0].name].bound_inputs
    pairs = zip(reversed(call.operands), reversed(bound), strict=False)
    return [(value, i) for value, i in reversed(list(pairs)) if 0 <= i < len(graph.nodes)]


def argument_keys(item: Proto, signature: Signature) -> list[str] | None:
    """The input key for each argument of a signature's function, if they match."""
    # Some versions of TensorFlow store a keyword as its parameter, and some in lower case.
    loose = {parameter_name(key).lower(): key for key in signature.inputs}
    keywords = item.bare_concrete_function.argument_keywords
    keys = [
        k if k in signature.inputs else loose.get(parameter_name(k).lower(), "") for k in keywords
    ]
    return keys if sorted(keys) == sorted(signature.inputs) else None


def _methods(model: Module, graph: Proto) -> Iterator[tuple[str, Method]]:
    signatures = read_signatures(model)
    for name, object_id in objects.children(graph, 0).items():
        names = objects.traces(graph, object_id)
        is_endpoint = name in signatures or name == _KERAS_ENDPOINT
        if not is_endpoint or len(names) != 1 or names[0] not in model.functions:
            continue
        function, saved = model.functions[names[0]], graph.nodes[object_id]
        keys = sorted(signatures, key=name.__ne__)
        wirings = [w for key in keys if (w := _wiring(function, key, signatures[key], graph))]
        is_wired = wirings and (wirings[0].signature == name or name not in signatures)
        if is_wired and saved.HasField("function"):
            trace = graph.concrete_functions[function.name]
            yield name, Method(copy.copy(saved), copy.copy(trace), tuple(wirings))


def _wiring(method: Function, key: str, signature: Signature, graph: Proto) -> Wiring | None:
    object_id = objects.signature_objects(graph).get(key, -1)
    names = [name for name in objects.traces(graph, object_id) if name in method.model.functions]
    if not names or (keys := argument_keys(graph.nodes[object_id], signature)) is None:
        return None
    inputs = [SignatureSlot(k, 0, signature.inputs[k].values[0].name) for k in keys]
    outputs = [
        SignatureSlot(name, component, value.name)
        for name, tensor in signature.outputs.items()
        for component, value in enumerate(tensor.values)
    ]
    bound = [list(graph.concrete_functions[name].bound_inputs) for name in (method.name, names[0])]
    ours, theirs = _unwrap(method), _unwrap(method.model.functions[names[0]])
    our_sources = [*range(len(inputs)), *(-1 - i for i in bound[0])]
    their_sources = [*inputs, *(-1 - i for i in bound[1])]
    sizes = len(our_sources), len(their_sources), len(outputs)
    if ours.function is not theirs.function or not set(ours.results) <= set(theirs.results):
        return None
    if sizes != (len(method.arguments), theirs.argument_count, len(theirs.results)):
        return None
    arguments = {}
    for our_index, their_index in zip(ours.arguments, theirs.arguments, strict=True):
        source = their_sources[their_index]
        if isinstance(source, SignatureSlot):
            arguments[our_index] = source
        elif source != our_sources[our_index]:
            return None
    if sorted(arguments) != list(range(len(inputs))):
        return None
    results = (outputs[theirs.results.index(index)] for index in ours.results)
    return Wiring(key, tuple(arguments[index] for index in sorted(arguments)), tuple(results))


@dataclass
class _Callee:
    function: Function
    arguments: list[int]  # For each of its arguments, the one of the outer function.
    results: list[int]  # For each result of the outer function, the one of this.
    argument_count: int  # Of the outer function.


def _unwrap(function: Function) -> _Callee:
    """The innermost function behind wrappers that do nothing but call the next."""
    count, seen = len(function.arguments), {function}
    found = _Callee(function, list(range(count)), list(range(len(function.results))), count)
    while call := _only_call(found.function):
        operands = [value.source.node for value in call.operands]
        results = [value.source for value in found.function.results]
        inner = call.functions[0]
        if inner in seen or len(operands) != len(inner.arguments):
            break
        if any(n.op != ops.ARGUMENT or not n._is_boundary for n in operands):
            break
        if any(value.node is not call.node for value in results):
            break
        seen.add(inner)
        arguments = [found.arguments[node.attrs["index"]] for node in operands]
        found = _Callee(inner, arguments, [results[i].index for i in found.results], count)
    return found


def _only_call(function: Function) -> Call | None:
    others = (proto for proto in function._protos if proto.op not in ("Identity", "NoOp"))
    first, second = next(others, None), next(others, None)
    return plain_call(function[first.name]) if first and not second else None
