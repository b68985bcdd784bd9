"""Reads a serialized StableHLO program with jaxlib's MLIR bindings."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphrewrite.errors import Declined
from graphrewrite.runtime import isolation
from graphrewrite.runtime.stablehlo.program import Operation, Program, Region, Type

_ELEMENTS = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_DIMENSION_NUMBERS = {
    "dot_general": "DotDimensionNumbers",
    "scatter": "ScatterDimensionNumbers",
    **dict.fromkeys(("convolution", "dynamic_conv"), "ConvDimensionNumbers"),
    **dict.fromkeys(("gather", "dynamic_gather"), "GatherDimensionNumbers"),
}
_ENUMS = {
    "comparison_direction": "ComparisonDirectionAttr",
    "compare_type": "ComparisonTypeAttr",
    "fft_type": "FftTypeAttr",
}


def has_jaxlib() -> bool:
    return importlib.util.find_spec("jaxlib") is not None


def read_program(module: bytes) -> Program:
    """Declines what jaxlib cannot read. MLIR may crash on damaged bytes, so it runs in a fork."""
    return isolation.call(_read, module, ops=())


def _read(module: bytes) -> Program:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import chlo, sdy, stablehlo

    with ir.Context() as context:
        context.enable_multithreading(False)
        for dialect in (stablehlo, chlo, sdy):
            dialect.register_dialect(context)
        try:
            parsed = stablehlo.deserialize_portable_artifact(context, module).operation
            parsed.verify()
        except (ValueError, ir.MLIRError):
            raise Declined(
                "it is damaged, or too new for the installed jaxlib, which reads StableHLO up to "
                f"{stablehlo.get_current_version()}"
            ) from None
        reader = _Reader(ir, stablehlo)
        definitions = [
            op
            for op in parsed.regions[0].blocks[0].operations
            if op.operation.name == "func.func" and len(op.regions[0].blocks)
        ]
        return Program(
            {op.attributes["sym_name"].value: reader.region(op.regions[0]) for op in definitions},
            has_jax_dimensions=any(
                "jax.global_constant" in attrs
                for op in definitions
                if "arg_attrs" in op.attributes
                for attrs in op.attributes["arg_attrs"]
            ),
        )


class _Reader:
    def __init__(self, ir: Any, stablehlo: Any) -> None:
        self._ir, self._stablehlo = ir, stablehlo
        self._numbers: dict[Any, int] = {}

    def region(self, region: Any) -> Region:
        block = region.blocks[0]
        *operations, end = (self._operation(op.operation) for op in block.operations)
        arguments = block.arguments
        return Region(
            self._values(arguments), self._types(arguments), tuple(operations), end.operands
        )

    def _operation(self, op: Any) -> Operation:
        name = op.name.removeprefix("stablehlo.")
        # A location is such as `jit(apply)/Encoder/Dense_0/dot_general`.
        named = re.match(r'loc\("([^"]*)"[()]', str(op.location))
        path = named[1].split("/")[:-1] if named else []
        return Operation(
            name,
            self._values(op.operands),
            self._values(op.results),
            self._types(op.results),
            dict(self._attrs(name, op.attributes)),
            tuple(map(self.region, op.regions)),
            "/".join(part for part in path if re.fullmatch(r"[A-Za-z0-9][\w.]*", part, re.ASCII)),
        )

    def _values(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def _types(self, values: Any) -> tuple[Type, ...]:
        return tuple(self._type(value.type) for value in values)

    def _type(self, given: Any) -> Type:
        if not isinstance(given, self._ir.RankedTensorType) or given.encoding is not None:
            return Type(str(given))
        element = str(given.element_type)
        dims = tuple(None if size < 0 else size for size in given.shape)
        return Type(_ELEMENTS.get(element, element), dims)

    def _attrs(self, op: str, attrs: Any) -> Iterator[tuple[str, Any]]:
        for index in range(len(attrs)):
            try:
                name, attr = attrs[index].name, attrs[index].attr
            except TypeError:  # The bindings have no class for a tensor of complex numbers.
                continue
            if name.endswith("dimension_numbers") and op in _DIMENSION_NUMBERS:
                kind = getattr(self._stablehlo, _DIMENSION_NUMBERS[op])
                fields = (key for key, member in vars(kind).items() if isinstance(member, property))
                yield from ((key, getattr(kind(attr), key)) for key in fields)
            elif name in _ENUMS:
                yield name, getattr(self._stablehlo, _ENUMS[name])(attr).value
            else:
                yield name, self._attr(attr)

    def _attr(self, attr: Any) -> Any:
        ir = self._ir
        if isinstance(attr, ir.DenseElementsAttr):
            return self._array(attr)
        if isinstance(attr, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            return list(attr)
        if isinstance(attr, ir.ArrayAttr):
            return [self._attr(item) for item in attr]
        if isinstance(attr, ir.DictAttr):
            return dict(self._attrs("", attr))
        if isinstance(attr, ir.StringAttr):
            return attr.value_bytes.decode(errors="replace")
        is_scalar = isinstance(attr, ir.IntegerAttr | ir.BoolAttr | ir.FlatSymbolRefAttr)
        return attr.value if is_scalar else str(attr)

    def _array(self, attr: Any) -> Any:
        """A tensor of equal elements is one scalar. None for a type that NumPy lacks."""
        element = str(attr.type.element_type)
        if element not in _ELEMENTS:
            return None
        array = self._bfloat16s(attr) if element == "bf16" else np.asarray(memoryview(attr))
        if attr.is_splat and array.size:
            return np.array(array.flat[0])
        return np.array(array).reshape(attr.type.shape)

    def _bfloat16s(self, attr: Any) -> Any:
        """The bindings give these only as text: one hex string, or numbers and bit patterns."""
        import ml_dtypes

        text = str(attr).partition("<")[2].partition(">")[0]
        if text.startswith('"0x'):
            return np.frombuffer(bytes.fromhex(text[3:-1]), ml_dtypes.bfloat16)
        numbers = [
            np.uint16(int(word, 16)).view(ml_dtypes.bfloat16) if "x" in word else float(word)
            for word in re.findall(r"[^][, ]+", text)
        ]
        return np.array(numbers, ml_dtypes.bfloat16)
