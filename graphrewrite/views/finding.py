"""Finds functions and tensors by what people know of their names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.analysis.addresses import Addresses
from graphrewrite.analysis.shapes.inference import Shapes
from graphrewrite.display import Block, Table, columns, counted
from graphrewrite.errors import UsageError, suggestion
from graphrewrite.escaping import printable
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.model import Model
from graphrewrite.ir.serde.canonical_model import function_stem
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.views.summary import type_to_dict

_TENSORS_SHOWN = 40
_CANDIDATES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Found:
    """A tensor, with the address that `expose`, `extract` and `draw` take."""

    address: str
    op: str
    dtype: DType | None
    shape: Shape

    def to_dict(self) -> dict[str, Any]:
        """As in the JSON of `inspect --find`."""
        return {"address": self.address, "op": self.op, **type_to_dict(self.dtype, self.shape)}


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
        short_names = {function_stem(full).removeprefix("__inference_") for full in model.functions}
        hint = suggestion(name, {*model.functions, *short_names})
        hint = hint or " `graphrewrite inspect MODEL --all` lists them."
        raise UsageError(f"There is no function named '{name}'.{hint}")
    return model.functions[fits[0]]


def find_tensors(model: Model, pattern: str, *, infer_shapes: bool = False) -> list[Found]:
    """The tensors with `pattern` anywhere in their address, or as their op, in any case."""
    in_address = re.compile(fnmatch.translate(f"*{pattern}*"), re.IGNORECASE).match
    is_op = re.compile(fnmatch.translate(pattern), re.IGNORECASE).match
    shapes = Shapes(model, trust_batch_size=True) if infer_shapes else None
    return [
        Found(
            address=address.name,
            op=value.node.op,
            dtype=value.dtype,
            shape=shapes.of(value) if shapes else value.shape,
        )
        for address in Addresses(model)
        if is_op((value := address.value).node.op) or in_address(address.name)
    ]


def format_found(found: Sequence[Found], *, in_full: bool, are_inferred: bool) -> str:
    rows, total = _rows_and_total(found, in_full, are_inferred)
    return "\n".join(map(printable, [*columns(rows), total]))


def found_blocks(found: Sequence[Found], *, in_full: bool, are_inferred: bool) -> Iterator[Block]:
    """For a notebook."""
    rows, total = _rows_and_total(found, in_full, are_inferred)
    if rows:
        yield Table(["Op", "Type", "Address"], rows, code=(1, 2))
    yield total


def _rows_and_total(
    found: Sequence[Found], in_full: bool, are_inferred: bool
) -> tuple[list[tuple[str, ...]], str]:
    shown = found if in_full else found[:_TENSORS_SHOWN]
    total = f"{counted(len(found), 'tensor')}." if found else "No tensor matches."
    if len(shown) < len(found):
        total = f"{len(shown)} of {len(found):,} tensors; --all lists them."
    if not are_inferred and any(f.shape.dims is None for f in shown):
        total += " --infer_shapes works out the shapes that the model does not record."
    return [(f.op, f"{f.dtype or '?'}{f.shape}", f.address) for f in shown], total
