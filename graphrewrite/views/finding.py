"""Finds functions and tensors by what people know of their names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from graphrewrite.analysis.addresses import Addresses
from graphrewrite.analysis.shapes import Shapes
from graphrewrite.errors import UsageError, suggestion
from graphrewrite.escaping import printable
from graphrewrite.ir.function import Function
from graphrewrite.ir.model import Model
from graphrewrite.ir.traits import function_stem
from graphrewrite.views.words import aligned, counted

_TENSORS_SHOWN = 40
_CANDIDATES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Found:
    address: str
    op: str
    dtype: str
    shape: str


def find_function(model: Model, name: str) -> Function:
    """The function with that name, or the only one with it but for its prefix or number."""
    if name in model.functions:
        return model.functions[name]
    wanted = {name, f"__inference_{name}"}
    fits = sorted(full for full in model.functions if wanted & {full, function_stem(full)})
    if len(fits) > 1:
        more = ", ..." * (len(fits) > _CANDIDATES_SHOWN)
        raise UsageError(f"'{name}' is ambiguous: {', '.join(fits[:_CANDIDATES_SHOWN])}{more}")
    if not fits:
        hint = suggestion(name, model.functions) or " `graphrewrite inspect --all` lists them."
        raise UsageError(f"There is no function named '{name}'.{hint}")
    return model.functions[fits[0]]


def find_tensors(model: Model, pattern: str, *, infer_shapes: bool = False) -> list[Found]:
    """The tensors with `pattern` anywhere in their address, or as their op, in any case."""
    in_address = re.compile(fnmatch.translate(f"*{pattern}*"), re.IGNORECASE).match
    is_op = re.compile(fnmatch.translate(pattern), re.IGNORECASE).match
    shapes = Shapes(model) if infer_shapes else None
    return [
        Found(
            address=address.name,
            op=value.node.op,
            dtype=str(value.dtype or "?"),
            shape=str(shapes.of(value) if shapes else value.shape),
        )
        for address in Addresses(model)
        if is_op((value := address.value).node.op) or in_address(address.name)
    ]


def format_found(found: Sequence[Found], *, in_full: bool, are_inferred: bool) -> str:
    shown = found if in_full else found[:_TENSORS_SHOWN]
    lines = aligned([(f.op, f"{f.dtype}{f.shape}", f.address) for f in shown])
    total = f"{counted(len(found), 'tensor')}." if found else "No tensor matches."
    if len(shown) < len(found):
        total = f"{len(shown)} of {len(found):,} tensors; --all lists them."
    if not are_inferred and any(f.shape == "[...]" for f in shown):
        total += " --infer_shapes works out the shapes that the model does not record."
    return "\n".join(map(printable, [*lines, total]))
