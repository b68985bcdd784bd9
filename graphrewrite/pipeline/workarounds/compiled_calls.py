"""Grappler lowers control flow to Switch and Merge, which XLA rejects, in a function that is marked
for XLA only on its call.

Such a model runs only while Grappler gives up on that function, which any edit can change.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite import ops
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import MUST_COMPILE


def keep_compiled_control_flow(model: Model) -> None:
    unmarked = (each for each in model.functions.values() if not each.attrs.get(MUST_COMPILE))
    compiled = (each for each in unmarked if each.callers and all(map(_is_marked, each.callers)))
    for function in ancestors(compiled, _own_callees):
        for node in function.find(*ops.IFS, *ops.CASES, *ops.WHILES):
            if node.attrs.get(ops.LOWERED):
                del node.attrs[ops.LOWERED]


def _is_marked(call: Node) -> bool:
    return bool(call.attrs.get(MUST_COMPILE))


def _own_callees(function: Function) -> Iterator[Function]:
    """Those that no other graph calls, since that one may need them lowered."""
    for call in filter(None, map(Call.of, function)):
        yield from (f for f in call.functions if all(n.graph is function for n in f.callers))
