"""Tells the callers of a function that it has gained an effect."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from graphrewrite.ir.core.node import Node
from graphrewrite.ir.types import op_families

if TYPE_CHECKING:
    from graphrewrite.ir.core.function import Function

_STATEFUL_FORMS = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessIf": "If",
    "StatelessCase": "Case",
    "StatelessWhile": "While",
}
_CALLS = op_families.PARTITIONED_CALLS | op_families.IFS | op_families.CASES | op_families.WHILES


def any_is_stateful(nodes: Iterable[Node]) -> bool:
    return any((op := node._definition()) and op.is_stateful for node in nodes)


def announce_effect(function: Function) -> None:
    """TensorFlow runs an effect only if each call on the way to it is a control output too."""
    pending, seen = [function], {function}
    while pending:
        callee = pending.pop()
        callee.is_stateful = True
        for caller in callee.callers:
            if caller._op not in _CALLS and caller._op != callee.name:
                continue
            graph = caller._graph
            graph._set_op(caller, _STATEFUL_FORMS.get(caller._op, caller._op))
            if graph is graph._model._graph:
                continue
            outer = cast("Function", graph)
            if outer._exit not in caller._control_consumers:
                outer._exit.add_control_inputs([caller])
                if outer not in seen:
                    seen.add(outer)
                    pending.append(outer)
