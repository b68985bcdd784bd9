"""Every place in which a model stores the name of a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator

from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types.attr_names import ASSIGNED_DEVICE
from graphrewrite.ir.types.attrs import encode
from graphrewrite.runtime.schema import Proto

_ARGUMENT_ATTRS = (ASSIGNED_DEVICE, "_composite_device")
_ALLOWED_DEVICES = "allowed_devices"
# These ops take devices as operands, so those can be changed but not cleared.
_DEVICE_OPERANDS = {
    **dict.fromkeys(
        ("Send", "Recv", "_Send", "_Recv", "_HostSend", "_HostRecv"), ("send_device", "recv_device")
    ),
    **dict.fromkeys(
        ("MultiDeviceIterator", "AnonymousMultiDeviceIterator", "AnonymousMultiDeviceIteratorV3"),
        ("devices",),
    ),
}
_WITH_DEVICE_ATTRS = frozenset({"VarHandleOp", *_DEVICE_OPERANDS})


def rewrite_devices(model: Module, rewrite: Callable[[str], str]) -> list[Node]:
    """Puts `rewrite(name)`, which must parse or be `name`, in the place of each device name.

    `rewrite` is asked once for each name, and never about the empty one. Returns the nodes
    that take devices as operands, which keep a name rather than lose it.
    """
    rewrite = functools.cache(rewrite)
    with_operands: list[Node] = []
    for graph in model.graphs:
        if not graph._is_indexed and _only_requests_devices(graph):
            _rewrite_requests(graph, rewrite)
        else:
            _rewrite_nodes(graph, rewrite)
            _rewrite_attrs(graph, rewrite)
            with_operands += graph.find(*_DEVICE_OPERANDS)
    for item in _placed_objects(model):
        if item.device and (device := rewrite(item.device)) != item.device:
            item.device = device
            model._journal.other_changed()
    return with_operands


def place_variable_objects(model: Module, names: Container[str], device: str) -> None:
    """Places the unplaced variables of the object graph that have one of these shared names."""
    for item in _placed_objects(model):
        if not item.device and getattr(item, "name", None) in names:
            item.device = device
            model._journal.other_changed()


def _only_requests_devices(graph: Graph) -> bool:
    """Reads the raw message, so that most graphs need not be indexed."""
    if isinstance(graph, Function):
        stored = (entry.attr for entry in graph._proto.arg_attr.values())
        if any(name in attrs for attrs in stored for name in _ARGUMENT_ATTRS):
            return False
    return not any(n.op in _WITH_DEVICE_ATTRS or ASSIGNED_DEVICE in n.attr for n in graph._protos)


def _rewrite_requests(graph: Graph, rewrite: Callable[[str], str]) -> None:
    count = 0
    for proto in graph._protos:
        if (old := proto.device) and (new := rewrite(old)) != old:
            proto.device = new
            count += 1
    if count:
        graph._journal.unindexed_nodes_changed(count)


def _rewrite_nodes(graph: Graph, rewrite: Callable[[str], str]) -> None:
    # This loop is all the work on a large model, so it skips the setters' checks.
    for node in graph.nodes:
        proto = node._proto
        if (old := proto.device) and (new := rewrite(old)) != old:
            proto.device = new
            node._changed()
        if ASSIGNED_DEVICE in proto.attr:
            _rewrite_attr(node, ASSIGNED_DEVICE, rewrite)


def _rewrite_attrs(graph: Graph, rewrite: Callable[[str], str]) -> None:
    for argument in graph.arguments if isinstance(graph, Function) else ():
        for name in _ARGUMENT_ATTRS:
            _rewrite_attr(argument.node, name, rewrite)
    for node in graph.find("VarHandleOp"):
        _rewrite_attr(node, _ALLOWED_DEVICES, rewrite)
    for node in graph.find(*_DEVICE_OPERANDS):
        for name in _DEVICE_OPERANDS[node._op]:
            _rewrite_attr(node, name, lambda device: rewrite(device) or device)


def _rewrite_attr(node: Node, name: str, rewrite: Callable[[str], str]) -> None:
    old = node.attrs.get(name)
    if not old or not all(isinstance(item, str) for item in old):
        return
    new = rewrite(old) if isinstance(old, str) else [item and rewrite(item) for item in old]
    if new != old:
        # A list of allowed devices with an empty entry allows all.
        node._store_attr(name, encode(name, new) if new and all(new) else None)


def _placed_objects(model: Module) -> Iterator[Proto]:
    """The messages of the object graph that have a `device`."""
    for item in model._meta_graph.object_graph_def.nodes if model._meta_graph else ():
        if item.HasField("resource"):
            yield item.resource
        elif item.HasField("variable"):
            yield item.variable
            yield from item.variable.experimental_distributed_variable_components
