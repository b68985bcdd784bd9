"""Turns variables, and the ops that read them, into constants and ordinary ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphrewrite import ops
from graphrewrite.analysis.variable_uses import Web
from graphrewrite.ir.core.builder import Builder
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.edits.change_op import variable_to_constant
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.interprocedural import retype_values
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape, are_compatible
from graphrewrite.ir.types.tensors import Tensor

_PLAIN_OPS = {
    "ReadVariableOp": "Identity",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
}


def why_not_constant(web: Web, values: Mapping[Node, Tensor]) -> str | None:
    dtypes = {tensor.dtype for tensor in values.values()}
    dtypes.update(n.attrs["dtype"] for n in (*values, *web.readers) if "dtype" in n.attrs)
    if len(dtypes) > 1:
        return "it shares an argument or a reader with a variable of another type"
    if len({variable.op == "VarHandleOp" for variable in values}) > 1:
        return "a ref variable and a resource variable share its name"
    if any(reader.attrs.get("batch_dims", 0) < 0 for reader in web.readers):
        return "a gather from it counts its batch dimensions from the end"
    for variable, tensor in values.items():
        if variable.attrs.get("shared_name") == ops.ANONYMOUS_VARIABLE:
            return "it is made anew in each run"
        if not _fits(tensor, variable):
            return f"the checkpoint gives '{variable.name}' another shape than it declares"
    return None


def _fits(tensor: Tensor, variable: Node) -> bool:
    declared = variable.attrs.get("shape", Shape())
    is_legacy = declared.rank == 0 and variable.op == "Variable"  # It wrote unknown as scalar.
    return is_legacy or are_compatible(declared, Shape(tensor.shape))


def make_constant(webs: Sequence[Web], values: Mapping[Node, Tensor]) -> None:
    """Every node keeps its name and its control edges."""
    types: dict[Value, tuple[DType, Shape]] = {}
    for web in webs:
        first, *others = (values[variable] for variable in web.variables)
        shape = Shape(first.shape) if all(t.shape == first.shape for t in others) else Shape()
        types.update(dict.fromkeys(web.carriers, (first.dtype, shape)))
    for variable, tensor in values.items():
        _hold(variable, tensor)
    retype_values.retype(types, sources=values)
    for web in webs:
        # These ran beside their variable, whatever device they asked for.
        home = web.variables[0]
        for node in (*web.readers, *(value.node for value in web.carriers)):
            if node in node.graph and node.device != home.device and not Call.of(node):
                node.assigned_device = ""
                node.requested_device = home.requested_device if node.graph is home.graph else ""
        for reader in web.readers:
            read_plainly(reader, reader.inputs[0])


def _hold(variable: Node, tensor: Tensor) -> None:
    variable_to_constant(variable, tensor)
    device = parse_device(variable.device)
    if tensor.dtype is DType.STRING and device and device.is_accelerator:
        variable.requested_device = variable.assigned_device = ""
    if not variable.device:
        for follower in variable.colocated_nodes:
            follower.colocated_with = [n for n in follower.colocated_with if n is not variable]


def read_plainly(reader: Node, value: Value) -> None:
    """Turns an op that reads a variable into one that reads `value`."""
    inputs = [value, *reader.inputs[1:]]
    if reader.op in _PLAIN_OPS:
        reader.become(_PLAIN_OPS[reader.op], inputs)
    elif reader.op == "ResourceGather":
        axis = Builder(reader).constant(reader.attrs["batch_dims"], name="axis").node
        _stay_beside(axis, reader.inputs[1])
        reader.become("GatherV2", [*inputs, *axis.outputs])
    else:
        _stay_beside(reader, value)
        if reader.outputs:
            reader.become("Const", [], attrs={"value": True})
        else:
            reader.become("NoOp", [])


def _stay_beside(node: Node, value: Value) -> None:
    """Keeps a node without inputs in the TF1 loop or branch that `value` is in."""
    if node.graph.has_v1_control_flow:
        node.add_control_inputs(node.graph.control_edges_for([value]))
