"""Runs the regions of a program on views, with one function for each op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import Builder, Declined, DType, EditError, Node, Shape, Value, ops
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._emitter import Emitter
from graphrewrite.passes.stablehlo._sizes import Size, Symbol
from graphrewrite.passes.stablehlo._views import View, dtype_of
from graphrewrite.runtime.stablehlo.program import Operation, Program, Region

Translation: TypeAlias = Callable[..., View | Sequence[View]]
"""Takes a `Translator`, the operation and a view for each operand."""

_MAX_DEPTH = 100
_MAX_RANK = 8  # Of TensorFlow's slices and pads.


class Untranslatable(Declined):
    """Its message names the op."""


@dataclass
class Module:
    """What the translators of one program share."""

    program: Program
    translations: Mapping[str, Translation]
    elementwise: frozenset[str]
    """The ops whose translations also take a tensor for a scalar."""
    checks_shapes: bool = True
    views: dict[int, View] = field(default_factory=dict)
    assertions: list[Node] = field(default_factory=list)
    depth: int = 0
    scope: str = ""
    """Of the call being inlined. The scopes of a function's ops are relative to it."""


class Translator(Emitter):
    def __init__(
        self, module: Module, b: Builder, outer: Emitter | None = None, *, is_loop: bool = False
    ) -> None:
        super().__init__(b, outer, is_loop=is_loop)
        self.module = module
        self.is_outermost = outer is None
        self._is_mapping = False

    def run(self, region: Region, arguments: Sequence[View]) -> list[View]:
        """The results of a region."""
        module, prefix = self.module, self.prefix
        if module.depth == _MAX_DEPTH:
            raise Declined("it is recursive")
        module.depth += 1
        module.views.update(zip(region.arguments, arguments, strict=True))
        for op in region.operations:
            self.prefix = f"{module.scope}{op.scope}/" if op.scope else prefix
            results = self.translate(op, [module.views[value] for value in op.operands])
            module.views.update(zip(op.results, results, strict=True))
        module.depth -= 1
        self.prefix = prefix
        return [module.views[value] for value in region.results]

    def apply(self, region: Region, *arguments: View) -> list[View]:
        """Runs a function of scalars on each element of some tensors."""
        was_mapping, self._is_mapping = self._is_mapping, True
        results = self.run(region, arguments)
        self._is_mapping = was_mapping
        return [x if x.rank else x.broadcast(arguments[0].dims, ()) for x in results]

    def translate(self, op: Operation, operands: Sequence[View]) -> list[View]:
        name = (
            f"custom_call @{op.attrs['call_target_name']}" if op.name == "custom_call" else op.name
        )
        try:
            return self._translate(name, op, operands)
        except Untranslatable:
            raise
        except (LookupError, TypeError, ValueError):
            if op.name != "custom_call":  # MLIR has verified the operands of any other op.
                raise
            raise Untranslatable(
                f"its {name} has other operands or attributes than JAX's"
            ) from None
        except EditError as refusal:
            raise Untranslatable(f"its {name} cannot be translated: {refusal}") from None

    def _translate(self, name: str, op: Operation, operands: Sequence[View]) -> list[View]:
        if name not in self.module.translations:
            raise Declined("no TensorFlow op is known to do the same")
        dtypes = list(map(dtype_of, op.types))
        if any(len(declared.dims or ()) > _MAX_RANK for declared in op.types):
            raise Declined(f"it has more than {_MAX_RANK} axes")
        if self._is_mapping:
            are_scalars = not any(declared.dims for declared in op.types)
            if are_scalars and name in ("broadcast_in_dim", "reshape"):
                return list(operands)
            if not are_scalars or name not in self.module.elementwise:
                raise Declined("a function of scalars holds it, and it is not elementwise")
        returned = self.module.translations[name](self, op, *operands)
        results = [returned] if isinstance(returned, View) else returned
        if [x.dtype for x in results] != dtypes:
            raise Declined("its result has another type than its operands")
        pairs = zip(results, op.types, strict=True)
        return [x if self._is_mapping else x.declared(declared.dims) for x, declared in pairs]

    def assume(self, symbol: Symbol, size: Size) -> None:
        """Replaces a symbol in all views so far."""

        def new(old: Size) -> Size:
            return sizes.substituted(old, {symbol: size})

        views = self.module.views
        for value, x in views.items():
            if isinstance(x.stored, np.ndarray) and x.dtype in sizes.DTYPES:
                flat = np.array([new(each) for each in x.stored.flat], object)
                x = replace(x, stored=flat.reshape(x.stored.shape))
            views[value] = replace(x, dims=tuple(map(new, x.dims)))

    def branch(
        self,
        condition: View,
        then: Callable[[Translator], Sequence[View]],
        otherwise: Callable[[Translator], Sequence[View]],
    ) -> Sequence[View]:
        """An If, unless the condition is known."""
        if condition.scalar is not None:
            return (then if condition.scalar else otherwise)(self)
        shapes: list[list[tuple[Size, ...]]] = []

        def body(build: Callable[[Translator], Sequence[View]]) -> Callable[[Builder], Any]:
            def run(b: Builder) -> list[Value]:
                inner = Translator(self.module, b, self)
                results = build(inner)
                shapes.append([x.dims for x in results])
                return list(map(inner.value, results))

            return run

        name, attrs = self.prefix + "cond", {ops.LOWERED: True}
        values = self.b.cond(self.value(condition), body(then), body(otherwise), name=name, **attrs)
        # A size that both branches spell alike is made of values from outside them.
        common = [
            [a if a == b else None for a, b in zip(*pair, strict=True)]
            for pair in zip(*shapes, strict=True)
        ]
        if values:
            values[0].node.attrs["output_shapes"] = list(map(static_shape, common))
        return list(map(View.of, values, common))

    def loop(
        self,
        condition: Callable[[Translator, list[View]], View],
        body: Callable[[Translator, list[View]], Sequence[View]],
        initial: Sequence[View],
    ) -> list[View]:
        """A While whose variables keep their shapes."""

        def views(values: Sequence[Value]) -> list[View]:
            return [View.of(value, x.dims) for value, x in zip(values, initial, strict=True)]

        def test(b: Builder, _count: Value, _limit: Value, *values: Value) -> Value:
            inner = Translator(self.module, b, self, is_loop=True)
            return inner.value(condition(inner, views(values)))

        def step(b: Builder, count: Value, limit: Value, *values: Value) -> list[Value]:
            inner = Translator(self.module, b, self, is_loop=True)
            return [b.AddV2(count, 1), limit, *map(inner.value, body(inner, views(values)))]

        # Gradients and tf2onnx take the first two variables for a counter and its limit.
        finals = self.b.while_loop(
            test,
            step,
            [0, -1, *map(self.value, initial)],
            name=self.prefix + "while",
            output_shapes=[Shape(()), Shape(()), *(static_shape(x.dims) for x in initial)],
            **{ops.LOWERED: True},
        )
        return views(finals[2:])

    def integer(self, size: Size) -> View:
        return View.of_array(size, DType.INT32)


def static_shape(dims: Sequence[Size | None]) -> Shape:
    return Shape(tuple(size if isinstance(size, int) else None for size in dims))


def integers(op: Operation, name: str, count: int, default: int = 1) -> list[int]:
    """An attribute that may be missing, or hold one number for all its elements."""
    given = np.ravel(op.attrs.get(name, default))
    return np.broadcast_to(given, count).tolist() if count else []
