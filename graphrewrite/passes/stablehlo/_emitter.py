"""Adds the nodes that views and sizes stand for, each once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from graphrewrite import Builder, DType, Value
from graphrewrite.passes.stablehlo import _sizes as sizes
from graphrewrite.passes.stablehlo._folding import fold
from graphrewrite.passes.stablehlo._sizes import Polynomial, Size, Symbol
from graphrewrite.passes.stablehlo._views import MAX_ARRAY_SIZE, Layout, Stored, View, numpy_of
from graphrewrite.runtime import kernels

_WIDER = {
    **dict.fromkeys((DType.FLOAT16, DType.BFLOAT16), DType.FLOAT32),
    **dict.fromkeys((DType.BOOL, DType.INT8, DType.INT16, DType.UINT8, DType.UINT16), DType.INT32),
    DType.UINT32: DType.INT64,
}


class Emitter:
    """Builds in one graph. In a loop, what needs none of its variables is built before it."""

    def __init__(self, b: Builder, outer: Emitter | None = None, *, is_loop: bool = False) -> None:
        self.b, self._outer, self._is_loop = b, outer, is_loop
        self.prefix: str = outer.prefix if outer else ""  # Of the names of new nodes.
        self._built: dict[Hashable, Any] = {}

    def emit(self, op: str, *operands: Any, **attrs: Any) -> Any:
        """As with a `Builder`, for a pure op."""
        values = [x for x in _flat(operands) if isinstance(x, Value)]
        owner = self
        while values and owner._outer and owner._is_loop and not owner._has_any(values):
            owner = owner._outer
        key = (op, _key(operands), repr(attrs))
        if key not in owner._built:
            owner._built[key] = getattr(owner.b, op)(*operands, name=self.prefix + op, **attrs)
        return owner._built[key]

    def _has_any(self, values: Sequence[Value]) -> bool:
        return any(value.node.graph is self.b.graph for value in values)

    def compute(self, op: str, dtype: DType, build: Callable[[DType], View]) -> View:
        """What `build` gives in that dtype, or else in a wider one for which `op` has a kernel."""
        found = kernels.kernels_for(op, "CPU")
        if dtype not in _WIDER or any(dtype in k.dtypes.get("T", [dtype]) for k in found):
            return build(dtype)
        result = build(_WIDER[dtype])
        return self.cast(result, dtype) if result.dtype is _WIDER[dtype] else result

    # Sizes

    def size(self, size: Size, dtype: DType = DType.INT32) -> Any:
        """A scalar operand."""
        if isinstance(size, int):
            return np.array(size % 2**64, np.uint64).astype(numpy_of(dtype))
        total = None
        # What is subtracted comes last, so that of `length - 1 - i` only one op stays in a loop.
        for term, n in sorted(size.terms, key=lambda t: (bool(t[0]) and t[1] < 0, not t[0])):
            subtracts = total is not None and bool(term) and n < 0
            factors = [self._symbol(symbol, dtype) for symbol in term]
            if (n := -n if subtracts else n) != 1 or not term:
                factors.append(self.size(n, dtype))
            part = functools.reduce(functools.partial(self.emit, "Mul"), factors)
            total = (
                part if total is None else self.emit("Sub" if subtracts else "AddV2", total, part)
            )
        return total

    def vector(self, given: Any, dtype: DType = DType.INT32) -> Any:
        """An operand for an array of sizes, or for lists of them."""
        array = np.array(given, object)
        if not any(isinstance(size, Polynomial) for size in array.flat):
            flat = [self.size(size, dtype) for size in array.flat]
            return np.array(flat, dtype.numpy).reshape(array.shape)
        if not array.ndim:
            return self.size(array.item(), dtype)
        return self.emit("Pack", [self.vector(row, dtype) for row in array])

    def _symbol(self, symbol: Symbol, dtype: DType) -> Value:
        x, y = symbol.operands
        if symbol.op in ("Shape", "Element"):
            x = self.emit("Shape", x) if symbol.op == "Shape" else x
            if y is not None:
                x = self.emit("StridedSlice", x, [y], [y + 1], [1], shrink_axis_mask=1)
        else:
            x = self.emit(symbol.op, self.size(x, symbol.dtype), self.size(y, symbol.dtype))
        return x if dtype is symbol.dtype else self.emit("Cast", x, DstT=dtype)

    def elements(self, x: View) -> list[Size]:
        """Those of a small integer tensor, flat."""
        shape = [x.static_size(axis, "the length of a shape") for axis in range(x.rank)]
        x = x if x.dtype in sizes.DTYPES else self.cast(x, DType.INT64)
        if isinstance(x.stored, np.ndarray):
            return list(np.broadcast_to(self.arranged(x, range(x.rank)), shape).flat)
        if not x.varying:
            return [sizes.element(self.operand(x, []), None)] * int(np.prod(shape))
        flat = self.grouped(x, [range(x.rank)])
        return [sizes.element(flat, index) for index in range(int(np.prod(shape)))]

    # Views

    def constant(self, array: Any, dtype: DType) -> View:
        if np.size(array) <= MAX_ARRAY_SIZE:
            return View.of_array(np.asarray(array).tolist() if np.size(array) else array, dtype)
        return View.of(self.b.constant(array, dtype, name=self.prefix + "Const"), np.shape(array))

    def arranged(self, x: View, layout: Layout) -> Any:
        """`x` in a layout with all its varying axes. The others keep the size 1."""
        stored, wanted = x.stored, list(layout)
        if list(x.layout) == wanted:
            return stored
        places = [wanted.index(a) if a is not None and a in wanted else -1 for a in x.layout]
        order = list(range(len(places)))
        if x.varying != [axis for axis in wanted if axis in x.varying]:
            order.sort(key=places.__getitem__)
            if isinstance(stored, np.ndarray):
                stored = stored.transpose(order)
            else:
                stored = self.emit("Transpose", stored, order)
        return self.reshaped(stored, [x.stored_dims[at] for at in order], x.dims_in(wanted))

    def operand(self, x: View, layout: Layout) -> Any:
        """`arranged`, in a form that the builder takes."""
        stored = self.arranged(x, layout)
        is_sizes = isinstance(stored, np.ndarray) and x.dtype in sizes.DTYPES
        return self.vector(stored, x.dtype) if is_sizes else stored

    def dense(self, x: View, layout: Layout | None = None) -> Any:
        """An operand with every element of `x`."""
        layout = range(x.rank) if layout is None else layout
        dims = [1 if axis is None else x.dims[axis] for axis in layout]
        if x.dims_in(layout) == dims:
            return self.operand(x, layout)
        if not x.varying:
            return self.emit("Fill", self.vector(dims), self.operand(x, []))
        return self.emit("BroadcastTo", self.operand(x, layout), self.vector(dims))

    def value(self, x: View, layout: Layout | None = None) -> Value:
        """`dense`, and never a literal."""
        operand = self.dense(x, layout)
        return operand if isinstance(operand, Value) else self.b.constant(operand, x.dtype)

    def grouped(self, x: View, groups: Sequence[Sequence[int]]) -> Any:
        """An operand with one axis for each group of axes."""
        dims = [sizes.product(x.dims[axis] for axis in group) for group in groups]
        return self.flattened(x, [axis for group in groups for axis in group], dims)

    def flattened(self, x: View, order: Sequence[int], dims: Sequence[Size]) -> Any:
        """An operand with the elements of `x`, taken with its axes in that order, and new sizes."""
        is_in_order = x.varying == [axis for axis in order if x.dims[axis] != 1]
        layout = x.layout if is_in_order else order
        old = [1 if axis is None else x.dims[axis] for axis in layout]
        return self.reshaped(self.dense(x, layout), old, dims)

    def reshaped(self, stored: Stored, old: Sequence[Size] | None, new: Sequence[Size]) -> Any:
        """With None for the old sizes, the Reshape is there to tell TensorFlow the new ones."""
        old, new = None if old is None else list(old), list(new)
        if old == new:
            return stored
        if isinstance(stored, np.ndarray) and all(isinstance(size, int) for size in new):
            return stored.reshape(new)
        for axis in (axis for axis, size in enumerate(new) if size == 1):
            if old == new[:axis] + new[axis + 1 :]:
                return self.emit("ExpandDims", stored, axis)
        if sum(isinstance(size, Polynomial) for size in new) == 1 and 0 not in new:
            new = [-1 if isinstance(size, Polynomial) else size for size in new]
        return self.emit("Reshape", stored, self.vector(new))

    def wrap(self, operand: Any, dims: Sequence[Size]) -> View:
        """The view of an operand."""
        if isinstance(operand, Value):
            return View.of(operand, dims)
        return self.constant(operand, DType.from_numpy(operand.dtype))

    # Elementwise ops

    def map(self, op: str, *operands: Any, **attrs: Any) -> View:
        """An elementwise op on views of one rank, scalar views and numbers."""
        data = operands[1:] if op == "SelectV2" else operands
        dtype = next(x.dtype for x in data if isinstance(x, View))
        views = [x if isinstance(x, View) else View.of_array(x, dtype) for x in operands]
        dims = _common_dims(views)
        views = [x if x.rank else x.broadcast(dims, ()) for x in views]
        if op == "SelectV2" and views[0].scalar is not None:
            chosen = views[1 if views[0].scalar else 2]
            return chosen.broadcast(dims, range(len(dims)))
        is_affine = op in ("AddV2", "Sub", "Mul") and any(x.scalar is not None for x in views)
        if is_affine and not dims and dtype in sizes.DTYPES:  # So that `n` and `n - 1` are related.
            views = [View.of_array(self.elements(x)[0], dtype) for x in views]
        layout = _common_layout(views)
        if all(isinstance(x.stored, np.ndarray) for x in views):
            arrays = [self.arranged(x, layout) for x in views]
            if folded := fold(op, arrays, dtype, attrs.get("DstT")):
                return View(folded[0], layout, dims, folded[1])

        def build(wide: DType) -> View:
            cast = (self.cast(x, wide) if x.dtype is dtype else x for x in views)
            result = self.emit(op, *(self.operand(x, _trimmed(layout, x)) for x in cast), **attrs)
            return View.of(result, dims, layout)

        return self.compute(op, dtype, build)

    def cast(self, x: View, dtype: DType) -> View:
        return x if x.dtype is dtype else self.map("Cast", x, DstT=dtype)

    def where(self, condition: View, x: Any, y: Any) -> View:
        return self.map("SelectV2", condition, x, y)


def _common_dims(views: Sequence[View]) -> tuple[Size, ...]:
    """Equal sizes may be spelled differently. The program's own spelling is that of a broadcast."""
    shaped = [x for x in views if x.rank]

    def best(axis: int) -> Size:
        ranked = sorted(shaped, key=lambda x: (not isinstance(x.dims[axis], int), axis in x.layout))
        return ranked[0].dims[axis]

    return tuple(map(best, range(shaped[0].rank if shaped else 0)))


def _common_layout(views: Sequence[View]) -> tuple[int | None, ...]:
    """That of the largest operand, if the others fit into it."""
    largest = max(views, key=lambda x: (len(x.varying), len(x.layout)))
    if all(set(x.varying) <= set(largest.layout) for x in views):
        return largest.layout
    return tuple(sorted({axis for x in views for axis in x.layout if axis is not None}))


def _trimmed(layout: tuple[int | None, ...], x: View) -> Layout:
    """Without the leading axes that TensorFlow's broadcasting adds to `x` by itself."""
    if x.layout == layout:
        return layout
    stored = (at for at, axis in enumerate(layout) if axis is not None and axis in x.layout)
    return layout[next(stored, len(layout)) :]


def _flat(operands: Sequence[Any]) -> list[Any]:
    return [
        x for operand in operands for x in (operand if isinstance(operand, list) else [operand])
    ]


def _key(operand: Any) -> Hashable:
    if isinstance(operand, list | tuple):
        return tuple(map(_key, operand))
    if isinstance(operand, Value):
        return operand
    array = np.asarray(operand)
    return array.dtype.name, array.shape, array.tobytes()
