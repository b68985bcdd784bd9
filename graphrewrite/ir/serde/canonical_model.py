"""All that a model says, in a form that is equal when two models say the same.

Each message is taken apart into the traits that are understood here and a rest, which is compared
as it is. So only what is cleared by name can be overlooked.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import text_format
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module, flush
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import INTERNAL_PREFIX, read_signatures
from graphrewrite.ir.query import printer
from graphrewrite.ir.serde.canonical_values import config_form, sort_keras_variables, tensor_form
from graphrewrite.ir.types import tensors
from graphrewrite.ir.types.attrs import decode
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.tensors import Tensor
from graphrewrite.ops import ARGUMENT
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto

FUNCTION = "function"
ARGUMENTS = "arguments"

_FUNCTION_NUMBER = re.compile(r"_[0-9]+(?=$|_[0-9]+(_|$)|_grad_|_rewritten)")
_LABEL_NUMBER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9]+$")
_DIGITS = re.compile(r"[0-9]+")
_FUNCTION_NAME_ATTRS = ("forward_function_name", "backward_function_name")
_TABLE_SCOPE = re.compile(r"^(key_value_init|text_file_init)[0-9]+(?=/)")
_SMALL_ATTR_BYTES = 200
_GRADIENT = "_gradient_op_type"


class Mention(NamedTuple):
    """A name that is made up anew at each export: a function's, or a label that nodes share."""

    kind: str
    name: str


class Trait(NamedTuple):
    form: Hashable
    """Equal for equal traits. It holds only the stems of the mentions."""
    source: Any
    mentions: tuple[Mention, ...] = ()

    def __str__(self) -> str:
        if isinstance(self.source, schema.AttrValue):
            return printer.format_attr(decode(self.source))
        if isinstance(self.source, Message):
            return text_format.MessageToString(self.source, as_one_line=True)
        if isinstance(self.source, dict):
            return ", ".join(f"{name} {part}".lstrip() for name, part in self.source.items())
        if isinstance(self.source, list):
            return f"({', '.join(map(_spelling, self.source))})"
        return printer.format_attr(self.source) if type(self.source) is Tensor else str(self.source)


Traits: TypeAlias = dict[str, Trait]


def function_stem(name: str) -> str:
    return _FUNCTION_NUMBER.sub("", name)


class CanonicalModel:
    """Reads the traits of a model's parts. The model must not be edited meanwhile."""

    def __init__(self, model: Module) -> None:
        flush(model)
        self.model = model
        self._meta = schema.MetaGraphDef() if model._meta_graph is None else model._meta_graph
        self._library = model._graph_def.library
        self._gradients = model._functions._gradients
        self._registered = {
            e.registered_op_type: e.gradient_func for e in self._library.registered_gradients
        }
        self._registered_functions = set(self._registered.values())
        self._small_attrs: dict[tuple[str, bytes, bool], Trait] = {}
        self._steady_names: dict[Node, str] = {}
        for function in model.functions.values():
            self._steady_names |= _without_table_numbers(function)

    def name_of(self, node: Node) -> str:
        """A node's name, but for a number that changes with each export."""
        return self._steady_names.get(node, node._name)

    def of_node(self, node: Node, *, arguments_by_name: bool = False) -> Traits:
        def end(producer: Node) -> str:
            is_argument = producer._op == ARGUMENT and producer._is_boundary
            if is_argument and not arguments_by_name:
                return f"argument {producer._proto.attr['index'].i}"
            return f"node {self.name_of(producer)}"

        proto = node._proto
        is_call = node._op in self.model._functions
        edges = tuple((end(v._node), v._port or v._index) for v in node._inputs)
        traits = {
            "op": self._function(node._op) if is_call else Trait(node._op, node._op),
            "inputs": Trait(edges, node._inputs),
        }
        if node._control_inputs:
            waits_for = sorted(node._control_inputs, key=end)
            traits["control inputs"] = Trait(tuple(map(end, waits_for)), waits_for)
        if _has_unportable_edges(node):
            traits["spelling"] = Trait(tuple(proto.input), ", ".join(proto.input))
        if proto.device:
            traits["device"] = Trait(proto.device, proto.device)
        if proto.HasField("experimental_type") or len(UnknownFieldSet(proto)):
            traits |= _rest(
                proto, "name", "op", "input", "device", "attr", "experimental_debug_info"
            )
        attrs = {**node._attr_defaults(), **proto.attr}
        traits |= self._attrs(attrs, is_table="Table" in node._op)
        if (tensor := node._graph._lazy_values.get(node)) is not None:
            traits["attr value"] = Trait(tensor_form(tensor), tensor)
        return traits

    def of_function(self, function: Function, *, arguments_by_name: bool = False) -> Traits:
        """What a function says besides its nodes."""
        proto, name = function._proto, function.name
        arguments = [value.node for value in function.arguments]
        traits = {ARGUMENTS: Trait(tuple(_DIGITS.sub("", a.name) for a in arguments), arguments)}
        for index, node in enumerate(arguments):
            title = f"argument {node.name if arguments_by_name else index}"
            attrs = self._attrs(proto.arg_attr[index].attr) if index in proto.arg_attr else {}
            traits[title] = _port(proto.signature.input_arg[index], attrs)
        for index, node in enumerate(function._results):
            traits[f"result {index}"] = self.of_node(node, arguments_by_name=arguments_by_name)[
                "inputs"
            ]
            name_trait = Trait(_DIGITS.sub("", node.name), node.name)
            port = _port(proto.signature.output_arg[index], {"named": name_trait})
            traits[f"type of result {index}"] = port
        effects = sorted(function.control_outputs, key=self.name_of)
        traits["control outputs"] = Trait(tuple(map(self.name_of, effects)), effects)
        traits |= self._attrs(proto.attr)
        known = ("name", "input_arg", "output_arg", "control_output")
        traits |= _rest(proto.signature, *known, title="signature")
        traits |= _rest(proto, "signature", "attr", "arg_attr", "node_def", "ret", "control_ret")

        if name in self._gradients:
            traits["gradient"] = self._function(self._gradients[name])
        if name in self._registered_functions:
            traits["role"] = Trait(True, "a registered gradient")
        if name in (aliases := self._meta.meta_info_def.function_aliases):
            traits["alias"] = Trait(aliases[name], aliases[name])
        if name in (concrete := self._meta.object_graph_def.concrete_functions):
            traits["Python signature"] = _message(concrete[name])
        return traits

    def of_interface(self) -> Traits:
        model = self.model
        traits = {"kind": Trait(model.kind, model.kind)}
        if tags := ",".join(sorted(set(model.tags))):
            traits["tags"] = Trait(tags, tags)
        for key, signature in read_signatures(model).items():
            stored = self._meta.signature_def[key]
            traits |= _rest(stored, "inputs", "outputs", title=f"signature {key}", even_empty=True)
            for role, infos, described in (
                ("input", stored.inputs, signature.inputs),
                ("output", stored.outputs, signature.outputs),
            ):
                for name, tensor in described.items():
                    text = f"{tensor.dtype}{tensor.shape} {' '.join(v.name for v in tensor.values)}"
                    traits[f"signature {key}, {role} {name}"] = Trait(_bytes(infos[name]), text)
        for role, values in (("input", model.inputs), ("output", model.outputs)):
            for value in values:
                text = f"{value.dtype or '?'}{value.shape}"
                traits[f"{role} {value.name}"] = Trait(text, text)
        return traits | {f"target {node.name}": Trait(True, node.op) for node in model.targets}

    def of_objects(self) -> Traits:
        """The objects that `tf.saved_model.load` builds."""
        traits = {}
        originals = self._meta.object_graph_def.nodes
        copies = [_without(stored) for stored in originals]
        sort_keras_variables(copies)
        for index, (stored, item) in enumerate(zip(originals, copies, strict=True)):
            names = []
            if item.HasField("function"):
                names = item.function.concrete_functions[:]
                item.function.concrete_functions[:] = map(function_stem, names)
            for kind, field in (
                ("bare_concrete_function", "concrete_function_name"),
                ("captured_tensor", "concrete_function"),
            ):
                if item.HasField(kind):
                    names = [getattr(getattr(item, kind), field)]
                    setattr(getattr(item, kind), field, function_stem(names[0]))
            named = [self._function(name) for name in names]
            form = (_bytes(item), *(trait.form for trait in named))
            mentions = tuple(mention for trait in named for mention in trait.mentions)
            traits[f"object {index}"] = Trait(form, stored, mentions)
        return traits

    def of_metadata(self) -> Traits:
        """All else but provenance: debug information, TensorFlow's version and the op list."""
        model, meta = self.model, self._meta
        traits = {f"collection {key}": _message(c) for key, c in meta.collection_def.items()}
        for key, signature in meta.signature_def.items():
            if key.startswith(INTERNAL_PREFIX):
                traits[f"signature {key}"] = _message(signature)
        if meta.HasField("object_graph_def"):
            objects = meta.object_graph_def
            traits |= _rest(
                objects, "nodes", "concrete_functions", title="object graph", even_empty=True
            )
            for name in objects.concrete_functions:
                if name not in model.functions:
                    traits[f"object graph: {name}"] = _message(objects.concrete_functions[name])
        for name, gradient in self._gradients.items():
            if name not in model.functions:
                traits[f"gradient of {name}"] = self._function(gradient)
        for name in self._registered_functions:
            if name not in model.functions:
                traits[f"registered gradient {name}"] = Trait(True, "missing")
        for index, function in enumerate(model._functions._shadowed):
            traits[f"duplicate function {index}"] = _message(function._proto)
        if meta.HasField("saver_def"):
            traits["saver"] = _message(meta.saver_def)
        if assets := sorted(meta.asset_file_def, key=_bytes):
            traits["assets"] = _message(schema.MetaGraphDef(asset_file_def=assets))
        known = ("meta_info_def", "graph_def", "collection_def", "signature_def", "saver_def")
        traits |= _rest(meta, *known, "object_graph_def", "asset_file_def", title="MetaGraph")
        provenance = ("stripped_op_list", "stripped_default_attrs", "tensorflow_version")
        known_info = (*provenance, "tensorflow_git_version", "tags", "function_aliases")
        traits |= _rest(meta.meta_info_def, *known_info, title="MetaGraph information")
        traits |= _rest(model._graph_def, "node", "library", "debug_info", title="graph")
        known_parts = ("function", "gradient", "registered_gradients")
        traits |= _rest(self._library, *known_parts, title="library")
        if model.kind == "saved_model":
            traits |= _rest(model._message, "meta_graphs", title="SavedModel")
            if others := self.other_meta_graphs():
                traits["other MetaGraphs"] = Trait(tuple(others), "; ".join(others))
        return dict(sorted(traits.items()))

    def other_meta_graphs(self) -> list[str]:
        """The tags of the MetaGraphs in the file that the model does not view."""
        metas = self.model._message.meta_graphs if self.model.kind == "saved_model" else ()
        others = (m for index, m in enumerate(metas) if index != self.model._meta_graph_index)
        return sorted(",".join(sorted(meta.meta_info_def.tags)) for meta in others)

    def _function(self, name: str) -> Trait:
        if name not in self.model._functions:
            return Trait(name, name)
        return Trait((FUNCTION, function_stem(name)), name, (Mention(FUNCTION, name),))

    def _attrs(self, attrs: Mapping[str, Proto], *, is_table: bool = False) -> Traits:
        return {f"attr {name}": self._attr(name, attrs[name], is_table) for name in sorted(attrs)}

    def _attr(self, name: str, attr: Proto, is_table: bool) -> Trait:
        data = attr.SerializeToString()
        if len(data) > _SMALL_ATTR_BYTES:
            return self._read_attr(name, attr, is_table)
        key = (name, data, is_table)
        if key not in self._small_attrs:  # Most come up again and again.
            self._small_attrs[key] = self._read_attr(name, attr, is_table)
        return self._small_attrs[key]

    def _read_attr(self, name: str, attr: Proto, is_table: bool) -> Trait:
        which = attr.WhichOneof("value")
        if which == "tensor":
            return Trait(tensor_form(tensors.wrap_tensor(attr.tensor)), attr)
        if which == "s":
            return self._string(name, decode(attr), is_table)._replace(source=attr)
        if which != "func" and not (which == "list" and attr.list.func):
            return Trait(attr.SerializeToString(), attr)
        forms: list[Hashable] = [_bytes(_without(attr.list, "func"))]
        mentions: list[Mention] = []
        for ref in attr.list.func or [attr.func]:
            parts = {"": self._function(ref.name), **self._attrs(ref.attr)}
            forms.append(tuple((key, part.form) for key, part in parts.items()))
            mentions += [mention for part in parts.values() for mention in part.mentions]
        return Trait((which, *forms), attr, tuple(mentions))

    def _string(self, name: str, text: str, is_table: bool) -> Trait:
        if name == _GRADIENT and text in self._registered:
            return self._function(self._registered[text])
        if name in _FUNCTION_NAME_ATTRS and text in self.model._functions:
            return self._function(text)
        is_label = name in (_GRADIENT, "api_implements", *_FUNCTION_NAME_ATTRS)
        if (is_label or (is_table and name == "shared_name")) and _LABEL_NUMBER.search(text):
            return Trait(("label", _LABEL_NUMBER.sub("#", text)), text, (Mention(name, text),))
        if name == "_user_specified_name" and text.isdigit():  # A captured tensor's id.
            return Trait(("id",), text)
        return Trait(config_form(text) if name == "config_proto" else text, text)


def _has_unportable_edges(node: Node) -> bool:
    """Whether the edges are written in a way that only some loaders accept."""
    graph = node._graph
    in_short = isinstance(graph, Function) and any(e.count(":") == 1 for e in node._proto.input)
    return in_short or node in graph._out_of_order


def _without_table_numbers(graph: Graph) -> dict[Node, str]:
    """The initializer of a lookup table has the table's id in its scope."""
    new = {n: _TABLE_SCOPE.sub(r"\1#", n._name) for n in graph.nodes if _TABLE_SCOPE.match(n._name)}
    is_distinct = len(set(new.values())) == len(new) and not any(n in graph for n in new.values())
    return new if is_distinct else {}


def _spelling(item: Node | Value) -> str:
    return item.name if isinstance(item, Node) else printer._format_input(item)


def _port(port: Proto, more: Traits) -> Trait:
    """A function's argument or result as one trait."""
    parts = {"": Trait(port.type, DType(port.type)), **more}
    parts |= _rest(port, "name", "type", title="with")
    form = tuple((name, part.form) for name, part in parts.items())
    return Trait(form, parts, tuple(m for part in parts.values() for m in part.mentions))


def _bytes(message: Proto) -> bytes:
    return message.SerializeToString(deterministic=True)


def _message(message: Proto) -> Trait:
    return Trait(_bytes(message), message)


def _without(message: Proto, *fields: str) -> Proto:
    copy = type(message)()
    if len(UnknownFieldSet(message)):  # Only a whole copy has them.
        copy.CopyFrom(message)
        for field in set(fields) & set(message.DESCRIPTOR.fields_by_name):
            copy.ClearField(field)
        return copy
    return type(message)(**{f.name: v for f, v in message.ListFields() if f.name not in fields})


def _rest(
    message: Proto, *known: str, title: str = "other fields", even_empty: bool = False
) -> Traits:
    trait = _message(_without(message, *known))
    return {title: trait} if trait.form or even_empty else {}
