"""What is known about an op before looking at any node."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from graphrewrite.ir.types.dtypes import REF_OFFSET, DType
from graphrewrite.ops import V1_CONTROL_FLOW
from graphrewrite.runtime.schema import Proto

MAX_LIST_LENGTH = 2**20
"""A longer list of inputs or outputs counts as corrupt, and its node as unknown."""


# Ops that are registered as stateless, yet do more than compute outputs from inputs.
# testdata/op_purity.txt holds the verdict on every op.
_IMPURE_THOUGH_STATELESS = re.compile(
    r"_.*|Placeholder.*|.*(Queue|Save|Restore|Reader|Inplace|Dataset|Iterator|PyFunc).*"
    r"|(TPU|Xla|Collective|Nccl|TensorArray|Stack|Debug|Fractional|Unbatch).*"
    r"|Abort|Batch|ControlTrigger|FakeParam|MatchingFiles|ReadFile|WriteFile|ImmutableConst"
    r"|(Get|Delete)Session.*|DecodeProtoV2|EncodeProto|GenerateVocabRemapping"
    r"|(DTensor|Relayout|CopyToMesh).*|CustomAggregator|GetTpuTaskId|MlirPassthroughOp"
)


class Port(NamedTuple):
    """One declared input or output of an op, which may stand for a list of tensors."""

    name: str
    dtype: int
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool


class Slot(NamedTuple):
    """One tensor of a port."""

    port: str
    offset: int
    dtype: DType | None
    is_ref: bool
    is_handle: bool


class Op:
    """An OpDef, or a function's signature, in a form that is quick to query."""

    def __init__(self, definition: Proto, *, is_registered: bool) -> None:
        self.name: str = definition.name
        self.is_registered = is_registered
        self.is_stateful: bool = definition.is_stateful
        self.inputs = tuple(map(_port, definition.input_arg))
        self.outputs = tuple(map(_port, definition.output_arg))
        self.attr_kinds: dict[str, str] = {attr.name: attr.type for attr in definition.attr}
        self.defaults: dict[str, Proto] = {
            attr.name: attr.default_value
            for attr in definition.attr
            if attr.HasField("default_value")
        }
        self.limited_attrs: dict[str, Proto] = {
            attr.name: attr
            for attr in definition.attr
            if attr.has_minimum or attr.HasField("allowed_values")
        }
        self.output_length_attrs = frozenset(
            port.number_attr or port.type_list_attr for port in self.outputs
        ) - {""}
        is_single = len(self.outputs) == 1 and not self.output_length_attrs
        self._output_type_attr = self.outputs[0].type_attr if is_single else ""
        self._slots_by_dtype: dict[int, list[Slot] | None] = {}
        self.takes_functions = any("func" in kind for kind in self.attr_kinds.values())
        self.is_pure = (
            is_registered
            and not self.is_stateful
            and (bool(self.outputs) or self.name == "NoOp")  # Any other runs for its effect.
            and not self.takes_functions
            and self.name not in V1_CONTROL_FLOW
            and not _IMPURE_THOUGH_STATELESS.fullmatch(self.name)
            and not any(port.is_ref for port in (*self.inputs, *self.outputs))
        )

    def output_slots(self, attrs: Proto) -> list[Slot] | None:
        """`slots` of the outputs, cached for the many ops with one output of type `T`."""
        if self._output_type_attr not in attrs:
            return self.slots(self.outputs, attrs)
        dtype = attrs[self._output_type_attr].type
        if dtype not in self._slots_by_dtype:
            self._slots_by_dtype[dtype] = self.slots(self.outputs, attrs)
        return self._slots_by_dtype[dtype]

    def slots(self, ports: tuple[Port, ...], attrs: Proto) -> list[Slot] | None:
        """The tensors of `ports` under a node's attributes; None if their number is not known."""
        slots = []
        for name, dtype, type_attr, number_attr, type_list_attr, is_ref in ports:
            if type_list_attr:
                types = self._attr(attrs, type_list_attr)
                if types is None or types.placeholder:
                    return None
                slots += [_slot(name, i, t, is_ref) for i, t in enumerate(types.list.type)]
                continue
            if type_attr:
                chosen = self._attr(attrs, type_attr)
                dtype = 0 if chosen is None else chosen.type
            if not number_attr:
                slots.append(_slot(name, 0, dtype, is_ref))
                continue
            number = self._attr(attrs, number_attr)
            if number is None or number.placeholder or not 0 <= number.i <= MAX_LIST_LENGTH:
                return None
            slots += [_slot(name, i, dtype, is_ref) for i in range(number.i)]
        return slots

    def _attr(self, attrs: Mapping[str, Proto], name: str) -> Proto | None:
        return attrs[name] if name in attrs else self.defaults.get(name)


def _port(arg: Proto) -> Port:
    return Port(arg.name, arg.type, arg.type_attr, arg.number_attr, arg.type_list_attr, arg.is_ref)


@functools.lru_cache(maxsize=2**16)
def _slot(port: str, offset: int, dtype: int, is_ref: bool) -> Slot:
    base = dtype % REF_OFFSET
    is_ref = is_ref or dtype > REF_OFFSET
    is_handle = is_ref or base == DType.RESOURCE
    return Slot(port, offset, DType(base) if base else None, is_ref, is_handle)
