"""Keeps Keras's endpoints in step with their signatures.

Keras exports one function three times: as the method `serve`, which TFSMLayer calls, and as the
signatures `serve` and `serving_default`. An edit of one signature is an edit of all three.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphrewrite.ir.metadata.signatures import ServedSignature, served_signatures
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph import structures
from graphrewrite.ir.object_graph.carry_over import drop_object_graph
from graphrewrite.ir.object_graph.links import Method, SignatureSlot, Wiring
from graphrewrite.ir.object_graph.object_writer import inputs_of
from graphrewrite.ir.saved_model.endpoints import find_endpoint, publish_signature
from graphrewrite.ir.saved_model.warmup import Signatures
from graphrewrite.pipeline.context import Context
from graphrewrite.runtime.schema import Proto

_Specs = Mapping[SignatureSlot, Proto]


def twins_of(model: Model, key: str | None) -> list[str]:
    """The signatures that are the same endpoint as one, with the same keys."""
    signatures = served_signatures(model)
    groups = ([w.signature for w in method.wirings] for method in _methods(model).values())
    twins = (twin for group in groups if key in group for twin in group if twin in signatures)
    return [twin for twin in twins if key and _keys(signatures[twin]) == _keys(signatures[key])]


def follow_endpoints(ctx: Context, before: Signatures) -> None:
    """Brings the twins and the method of each edited signature into line with it."""
    model = ctx.model
    for name, method in _methods(model).items():
        now = served_signatures(model)
        keys = {w: key for w in method.wirings if (key := _key_now(w.signature, before, now))}
        if edited := [w for w, key in keys.items() if now[key] != before[w.signature]]:
            source = edited[0]
            keys = {
                w: key
                for w, key in keys.items()
                if _keys(before[w.signature]) == _keys(before[source.signature])
            }
            top = find_endpoint(model, keys[source]).top
            for twin in (key for wiring, key in keys.items() if wiring not in edited):
                publish_signature(model, twin, top.inputs, top.outputs)
            # The writer rebuilds a method in place only from the signature of its name.
            is_renaming = _tensors(now[keys[source]]) == _tensors(before[source.signature])
            can_follow = is_renaming or name in keys.values()
            if not can_follow and (warning := drop_object_graph(model)):
                ctx.warn(warning)
            method, wiring = _adapted(name, method, source, keys[source], ctx)
            wirings = [_moved(wiring, key, model) for key in keys.values()]
        else:
            wirings = [dataclasses.replace(wiring, signature=key) for wiring, key in keys.items()]
        if wirings:
            wirings.sort(key=lambda wiring: wiring.signature != name)
            methods = _methods(model) | {name: dataclasses.replace(method, wirings=tuple(wirings))}
            model._object_links = dataclasses.replace(model._object_links, methods=methods)


def _methods(model: Model) -> dict[str, Method]:
    return dict(model._object_links.methods) if model._object_links else {}


def _keys(signature: ServedSignature) -> tuple[set[str], set[str]]:
    return set(signature.inputs), set(signature.outputs)


def _tensors(signature: ServedSignature) -> tuple[object, object]:
    return set(signature.inputs.values()), set(signature.outputs.values())


def _key_now(key: str, before: Signatures, now: Signatures) -> str | None:
    """What has become of a signature, which may have been renamed or replaced by another."""
    if key not in before or now.get(key) == before[key]:
        return key if key in before else None
    renamed = (new for new in now if now[new] == before[key] != before.get(new))
    is_edited = key in now and not any(now[key] == before[k] != now.get(k) for k in before)
    return next(renamed, key if is_edited else None)


def _specs(model: Model, key: str) -> tuple[_Specs, _Specs]:
    """Of a signature's inputs and outputs. All the parts of a composite output have its spec."""
    signature, top = model.signatures[key], find_endpoint(model, key).top
    inputs = {
        SignatureSlot(i.key, 0, i.value.name): structures.tensor_spec(i.value.dtype, i.shape, i.key)
        for i in inputs_of(signature)
    }
    outputs = {
        SignatureSlot(name, component, value.name): structures.spec_of(tensor.stored, name)
        for name, tensor in top.outputs.items()
        for component, value in enumerate(tensor.values)
    }
    return inputs, outputs


def _moved(wiring: Wiring, key: str, model: Model) -> Wiring:
    """The same keys in a twin."""
    inputs, outputs = ({slot[:2]: slot for slot in side} for side in _specs(model, key))
    return Wiring(
        key,
        tuple(inputs.get(slot[:2], slot) for slot in wiring.arguments),
        tuple(outputs.get(slot[:2], slot) for slot in wiring.results),
    )


def _adapted(
    name: str, method: Method, old: Wiring, key: str, ctx: Context
) -> tuple[Method, Wiring]:
    """The method keeps the structure of its arguments and results as far as they still exist."""
    inputs, outputs = _specs(ctx.model, key)
    saved, trace = copy.copy(method.saved), copy.copy(method.trace)

    arguments = _successors(old.arguments, inputs)
    if set(arguments) == set(inputs):
        specs = (leaf for _, leaf in structures.leaves(trace.canonicalized_input_signature))
        for spec, slot in zip(filter(structures.tensor_count, specs), arguments, strict=False):
            if slot and spec.HasField("tensor_spec_value"):
                spec.tensor_spec_value.shape.CopyFrom(inputs[slot].tensor_spec_value.shape)
    else:
        positional: Sequence[Any] = ()
        if set(arguments) >= set(inputs):
            left = (inputs[slot] if slot else None for slot in arguments)
            positional, keywords = _pruned(trace.canonicalized_input_signature, left)
            positional = [] if keywords else positional
        if not positional and inputs:
            arguments, nest = _by_key(inputs)
            positional = [nest]
        spec = structures.function_spec([f"args_{i}" for i in range(len(positional))])
        spec.input_signature.CopyFrom(structures.encode(tuple(positional)))
        saved.function.function_spec.CopyFrom(spec)
        trace.canonicalized_input_signature.CopyFrom(structures.encode((tuple(positional), {})))
        keys = ", ".join(repr(slot.key) for slot in arguments if slot)
        ctx.warn(f"The method `{name}` follows its signature, and now takes {keys or 'nothing'}.")

    results = _successors(old.results, outputs)
    fields = set(trace.output_signature.dict_value.fields)
    is_by_key = bool(fields) and fields == {slot.key for slot in old.results}
    # A caller who has to send new inputs changes anyway, and may need the new outputs for them.
    takes_more = len(inputs) > len(old.arguments)
    if None in results or ((is_by_key or takes_more) and set(results) != set(outputs)):
        results, nest = _by_key(outputs, always=is_by_key)
        trace.output_signature.CopyFrom(structures.encode(nest))
    elif set(results) != set(outputs):
        ctx.warn(
            f"The method `{name}` keeps the structure of its results, which has no place for the "
            "new outputs. The signatures return them."
        )
    wiring = Wiring(key, tuple(filter(None, arguments)), tuple(filter(None, results)))
    return Method(saved, trace, method.wirings), wiring


def _successors(old: Sequence[SignatureSlot], new: _Specs) -> list[SignatureSlot | None]:
    """By tensor, else by key, else the one that came if only one went."""
    by_tensor = {slot.tensor: slot for slot in new}
    by_key = {slot[:2]: slot for slot in new}
    found = [by_tensor.get(slot.tensor) or by_key.get(slot[:2]) for slot in old]
    came = [slot for slot in new if slot not in found]
    if found.count(None) == len(came) == 1 and structures.tensor_count(new[came[0]]) == 1:
        found[found.index(None)] = came[0]
    return found


def _by_key(specs: _Specs, *, always: bool = False) -> tuple[list[SignatureSlot | None], Any]:
    """A dict of specs, or else the only one, with its tensors in the order of `tf.nest.flatten`."""
    nest = {slot.key: spec for slot, spec in specs.items()}
    return [*sorted(specs)], nest if always or len(nest) > 1 else next(iter(nest.values()))


def _pruned(structure: Proto, specs: Iterator[Proto | None]) -> Any:
    """A nest with the next of `specs` for each tensor. It leaves out those that are None."""
    children: Mapping[Any, Proto]
    match kind := structure.WhichOneof("kind"):
        case "dict_value":
            children = dict(sorted(structure.dict_value.fields.items()))
        case "list_value" | "tuple_value":
            children = dict(enumerate(getattr(structure, kind).values))
        case "named_tuple_value":
            children = dict(enumerate(pair.value for pair in structure.named_tuple_value.values))
        case _:
            return next(specs) if structures.tensor_count(structure) else structure
    pruned = {key: _pruned(child, specs) for key, child in children.items()}
    left = {key: child for key, child in pruned.items() if child is not None}
    if kind == "dict_value":
        return left
    return list(left.values()) if kind == "list_value" else tuple(left.values())
