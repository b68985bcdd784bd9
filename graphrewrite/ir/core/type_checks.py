"""Whether a node's inputs, attributes and outputs fit its op, before an edit makes them so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphrewrite.errors import EditError, suggestion
from graphrewrite.ir.core.holds import Hold
from graphrewrite.ir.core.value import Value, check_values
from graphrewrite.ir.types.attr_names import (
    ASSIGNED_DEVICE,
    CLUSTER_ATTRS,
    COLOCATION,
    OUTPUT_SHAPES,
)
from graphrewrite.ir.types.attrs import decode, encode, functions_named_in, is_of_kind
from graphrewrite.ir.types.op_defs import Op, Slot
from graphrewrite.ir.types.tensors import Tensor, is_lazy, wrap_tensor
from graphrewrite.runtime.schema import Proto

if TYPE_CHECKING:
    from graphrewrite.ir.core.graph import Graph
    from graphrewrite.ir.core.node import Node


def require_op(graph: Graph, name: str) -> Op:
    op = graph._model._find_op(name)
    if op is None:
        raise EditError(f"there is no op or function named '{name}'")
    return op


def infer_attrs(op: Op, inputs: Sequence[Value], attrs: Mapping[str, Proto]) -> dict[str, Proto]:
    """The type and length attributes that `inputs` imply and `attrs` does not give."""
    lengths = {}
    for port in op.inputs:
        if port.number_attr in attrs:
            lengths[port.name] = attrs[port.number_attr].i
        elif port.type_list_attr in attrs:
            lengths[port.name] = len(attrs[port.type_list_attr].list.type)
        elif not (port.number_attr or port.type_list_attr):
            lengths[port.name] = 1
    # The open lists share what is left, as those of ops with one length attribute do.
    share = (len(inputs) - sum(lengths.values())) // max(1, len(op.inputs) - len(lengths))
    inferred: dict[str, object] = {}
    position = 0
    for port in op.inputs:
        length = max(0, lengths.get(port.name, share))
        dtypes = [value.dtype for value in inputs[position : position + length]]
        position += length
        if port.number_attr:
            inferred[port.number_attr] = length
        if port.type_list_attr and None not in dtypes:
            inferred[port.type_list_attr] = dtypes
        if port.type_attr and any(dtypes):
            inferred.setdefault(port.type_attr, next(filter(None, dtypes)))
    return {name: encode(name, value) for name, value in inferred.items() if name not in attrs}


def mismatches(
    op: Op, inputs: Sequence[Value], attrs: Mapping[str, Proto]
) -> Iterator[tuple[str, str]]:
    """The kind and description of each way in which a node would not fit its op."""
    for name, kind in op.attr_kinds.items():
        if name in attrs:
            if not is_of_kind(attrs[name], kind):
                yield "attr_type", f"the attribute '{name}' is not of type {kind}"
        elif name not in op.defaults:
            yield "missing_attr", f"{op.name} needs the attribute '{name}'"
    slots = op.slots(op.inputs, attrs)
    if slots is None:
        return
    if len(slots) != len(inputs):
        yield "input_count", f"{op.name} takes {len(slots)} inputs here, not {len(inputs)}"
        return
    for index, (slot, value) in enumerate(zip(slots, inputs, strict=True)):
        given = value._slot()
        if given is None:
            continue
        if slot.dtype and given.dtype and slot.dtype is not given.dtype:
            yield (
                "input_dtype",
                f"input {index} must be {slot.dtype}; {value.name} is {given.dtype}",
            )
        elif slot.is_ref and not given.is_ref:
            yield "input_dtype", f"input {index} must be a reference; {value.name} is none"


def check_node(graph: Graph, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Proto]) -> None:
    for _, description in mismatches(op, inputs, attrs):
        raise EditError(description)
    _check_functions_exist(graph, attrs)


def check_new_attrs(op: Op, attrs: Mapping[str, Proto]) -> None:
    """Refuses values that an op rules out, and names that it lacks, which TensorFlow ignores."""
    for name, attr in attrs.items() if op.is_registered else ():
        if name not in op.attr_kinds and not name.startswith("_"):
            hint = suggestion(name, op.attr_kinds)
            raise EditError(f"{op.name} has no attribute '{name}'{hint and '.'}{hint}")
        limits = op.limited_attrs.get(name)
        if limits is None or attr.placeholder or not is_of_kind(attr, limits.type):
            continue
        value = decode(attr)
        items = value if isinstance(value, list) else [value]
        if limits.has_minimum and (value if limits.type == "int" else len(items)) < limits.minimum:
            raise EditError(f"the attribute '{name}' of {op.name} needs at least {limits.minimum}")
        allowed = decode(limits.allowed_values)
        if allowed and any(item not in allowed for item in items):
            choices = ", ".join(map(str, allowed))
            raise EditError(f"the attribute '{name}' of {op.name} must be one of {choices}")


def check_attr(node: Node, name: str, attr: Proto | None) -> None:
    """Refuses to set or delete an attribute where that would break the node or its consumers."""
    if attr is not None:
        _check_functions_exist(node._graph, {name: attr})
    op = node._definition()
    if op is not None and attr is not None:
        check_new_attrs(op, {name: attr})
    if op is None or name not in op.attr_kinds:
        return
    attrs = {key: stored for key, stored in node._proto.attr.items() if key != name}
    if attr is not None:
        attrs[name] = attr
    known = set(mismatches(op, node._inputs, node._proto.attr))
    for mismatch in mismatches(op, node._inputs, attrs):
        if mismatch not in known:
            raise EditError(mismatch[1])
    _check_outputs_survive(node, op.slots(op.outputs, attrs))


def listed_inputs(inputs: Sequence[Value]) -> list[Value]:
    if not isinstance(inputs, Iterable):
        raise EditError(f"{inputs!r} is not a list of inputs; write it in brackets")
    check_values(listed := list(inputs))
    return listed


def change_op(
    node: Node,
    op_name: str,
    inputs: Sequence[Value],
    given: Mapping[str, Any],
    *,
    is_retyping: bool = False,
) -> None:
    """`Node.become`. With `is_retyping`, the caller must retype the readers."""
    graph, inputs = node._graph, listed_inputs(inputs)
    graph._check_members(node)
    for value in inputs:
        node._check_producer(value._node)
    old_inputs, new_inputs = set(node._inputs), set(inputs)
    dropped = [value for value in node._inputs if value not in new_inputs]
    graph._feeds.check_not_bypassed(node, dropped, [v for v in inputs if v not in old_inputs])
    if op_name == node._op and len(inputs) == len(node._inputs) and not given:
        pairs = zip(inputs, node._inputs, strict=True)
        if node._definition() is None or all(new.dtype is old.dtype for new, old in pairs):
            for index, value in enumerate(inputs):
                node._check_input(index, value)
            node._connect(inputs)
            return
    if node._is_boundary or (op_name == node._op and node._called_functions() and not given):
        raise EditError(f"the types of '{node._name}' belong to a function's signature")
    if op_name != node._op and any(ref.needs_const for ref in node._references()):
        raise EditError(f"'{node._name}' must stay a Const for the object graph")
    if COLOCATION in given:
        raise EditError(f"'{COLOCATION}' names nodes; set `colocated_with` instead")
    op = require_op(graph, op_name)
    tensor = given.get("value") if op_name == "Const" else None
    if tensor is not None:  # A lazy tensor leaves only its dtype and shape in the attribute.
        dtype = given.get("dtype") or (node.outputs[0].dtype if len(node.outputs) == 1 else None)
        tensor = tensor if isinstance(tensor, Tensor) else Tensor(tensor, dtype)
        given = {**given, "value": wrap_tensor(tensor._proto), "dtype": tensor.dtype}
    stored = dict(node._proto.attr.items())
    chosen = {name: encode(name, value, op.attr_kinds.get(name)) for name, value in given.items()}
    kept = _surviving_attrs(node, op, stored)
    implied = {n for p in op.inputs for n in (p.type_attr, p.number_attr, p.type_list_attr)}
    fixed = {name: attr for name, attr in kept.items() if name not in implied} | chosen
    attrs = kept | infer_attrs(op, inputs, fixed) | chosen
    check_node(graph, op, inputs, attrs)
    is_same_op = op_name == node._op
    check_new_attrs(op, {n: a for n, a in attrs.items() if not is_same_op or a != stored.get(n)})
    outputs = op.slots(op.outputs, attrs)
    if not is_retyping:
        _check_outputs_survive(node, outputs)
    if is_retyping or outputs is None or len(outputs) != len(node.outputs) or not op.inputs:
        if OUTPUT_SHAPES not in given:
            attrs.pop(OUTPUT_SHAPES, None)
        node._proto.ClearField("experimental_type")

    graph._set_op(node, op_name)
    for name in sorted(stored.keys() | attrs.keys()):
        if attrs.get(name) is not stored.get(name):
            node._store_attr(name, attrs.get(name))
    if "value" in given or "value" not in attrs:
        graph._lazy_values.pop(node, None)
    if tensor is not None and is_lazy(tensor):
        graph._lazy_values[node] = tensor
    node._connect(inputs)


def _surviving_attrs(node: Node, op: Op, stored: Mapping[str, Proto]) -> dict[str, Proto]:
    """Those that `op` has, and the underscore ones unless they were about a call or an input."""
    is_call = op.takes_functions or op.name in node._graph._model._functions
    loses_marks = (node._called_functions() and not is_call) or (node._inputs and not op.inputs)
    about_any_node = (COLOCATION, ASSIGNED_DEVICE, OUTPUT_SHAPES, *CLUSTER_ATTRS)
    return {
        name: attr
        for name, attr in stored.items()
        if name in op.attr_kinds or name in about_any_node or (name[:1] == "_" and not loses_marks)
    }


def _check_outputs_survive(node: Node, slots: list[Slot] | None) -> None:
    held = (ref.index for ref in node._references() if ref.hold >= Hold.FOLLOW)
    named = sorted({index for index in held if index is not None})
    needed = [value for value in node._outputs.values() if value._uses]
    for value in (*needed, *map(node._output, named)):
        old = value._slot()
        if slots is None or value._port is not None or value._index >= len(slots):
            raise EditError(f"{value.name} is still needed")
        new = slots[value._index]
        if old and old.dtype and (new.dtype is not old.dtype or (old.is_ref and not new.is_ref)):
            raise EditError(f"{value.name} is still needed as {old.dtype}")


def _check_functions_exist(graph: Graph, attrs: Mapping[str, Proto]) -> None:
    for name in functions_named_in(attrs):
        if name and graph._model._find_op(name) is None:
            raise EditError(f"there is no function named '{name}'")
