from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, Node, UsageError, ancestors
from graphrewrite.ir.metadata.tf1_cond_contexts import is_named
from graphrewrite.ir.saved_model.endpoints import endpoints_of, rekey_signatures
from graphrewrite.passes.interface._shared import no_such


@dataclass(frozen=True, kw_only=True)
class KeepSignatures(ModelPass):
    """Drops all signatures but those named.

    The nodes and functions that only the dropped ones needed go with them. The checkpoint and the
    object graph stay, so methods of the loaded object still work; `serve` sheds those too.

    Options:
        names: The keys of the signatures to keep.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    names: Sequence[str]

    def run(self, model: Model, ctx: Context) -> None:
        signatures = model.signatures
        if not self.names:
            raise UsageError("Name at least one signature to keep.")
        for name in self.names:
            if name not in signatures:
                raise no_such("signature", name, signatures)
        dropped = {e.key: e.top for e in endpoints_of(model) if e.key and e.key not in self.names}
        if dropped:
            rekey_signatures(model, dict.fromkeys(dropped))
            _remove_released(model, (node for top in dropped.values() for node in top.nodes))
            ctx.count("signatures dropped", len(dropped))


def _remove_released(model: Model, released: Iterable[Node]) -> None:
    """Removes what `released` needed and nothing named needs, with all that depends on that."""
    graph = model.graph
    needed = ancestors(filter(is_named, graph))
    unneeded = (node for node in ancestors(released) if node not in needed and node in graph)
    graph.remove(*ancestors(unneeded, lambda node: node.users), drop_bookkeeping=True)
