"""Finds the outputs that hold the ids of the best few candidates, as a retriever's do."""

from graphrewrite import ops
from graphrewrite.execution.staging.interface import EntryTensor
from graphrewrite.execution.staging.scope import Scope, value_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value

_MAX_STEPS = 8
# The ops that map each id to another, with the input that takes the ids.
_MAPPINGS = {"Cast": 0, "AsString": 0, "LookupTableFind": 1, "LookupTableFindV2": 1}


def is_ranking(scope: Scope, output: EntryTensor) -> bool:
    """Whether the last axis has the indices that a TopK selects, or ids that they look up."""
    value = value_of(scope.model, output.address.tensor)
    try:
        return value is not None and _is_ranking(value, scope, _MAX_STEPS)
    except LookupError:  # A shape is not known.
        return False


def _is_ranking(value: Value, scope: Scope, steps: int) -> bool:
    def holds_ids(origin: Value) -> bool:
        node = origin.node
        if origin in scope.fed or not steps:
            return False
        if node.op in ("TopK", "TopKV2"):
            return origin.index == 1 and _leaves_some_out(node, scope)
        if node.op in ops.GATHERS | {"ResourceGather"}:
            rank = len(scope.static_dims(node.inputs[0]))
            slot = 1 if rank == node.attrs.get("batch_dims", 0) + 1 else None
        else:
            slot = _MAPPINGS.get(node.op)
        return slot is not None and _is_ranking(node.inputs[slot], scope, steps - 1)

    origins = scope.origins(value)
    return bool(origins) and all(map(holds_ids, origins))


def _leaves_some_out(top_k: Node, scope: Scope) -> bool:
    """A sort is a TopK of all candidates, and its result says nothing but their order."""
    k = top_k.attrs["k"] if top_k.op == "TopK" else scope.constant(top_k.inputs[1])
    if k is None:
        return all(origin in scope.fed for origin in scope.origins(top_k.inputs[1]))
    try:
        return bool(scope.static_dims(top_k.inputs[0])[-1] != k)
    except LookupError:
        return True
