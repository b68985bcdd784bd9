from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    Declined,
    DType,
    Function,
    Graph,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Tensor,
    UsageError,
    Value,
    ops,
)
from graphrewrite.analysis.control_deps import ControlDeps
from graphrewrite.analysis.effects import Effects
from graphrewrite.ir.core.module import scratch_of
from graphrewrite.ir.query.node_facts import is_known_op
from graphrewrite.ir.types.attr_names import MUST_COMPILE, NO_INLINE
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.precision._channels import ChannelAxis
from graphrewrite.passes.precision._encodings import INT8_MAX, encode, round_to_integers
from graphrewrite.passes.precision._keep import check_keep, kept_nodes
from graphrewrite.passes.precision._weights import count_variables, frozen_copy, served_nodes
from graphrewrite.transforms.control_edges import move_waiters
from graphrewrite.transforms.dead_code import remove_dead_code
from graphrewrite.transforms.freezing import freeze_variables
from graphrewrite.transforms.unused_operands import prune
from graphrewrite.transforms.weight_readers import Need
from graphrewrite.transforms.weight_storage import store_weights

_KERNELS = {"onednn": "_QuantizedMatMul", "xla": "XlaDotV2"}
_NEEDS = {
    "onednn": "oneDNN's int8 kernel needs a CPU with VNNI. On others it can be hundreds of times "
    "slower than float32.",
    "xla": "XLA compiles again for each new input shape. On CPU, start TensorFlow Serving with "
    "--xla_cpu_compilation_enabled=true.",
}
_MAX_TERMS = 2**16  # A longer sum could overflow int32.
# With AVX-512 but no VNNI, oneDNN sums two products with a uint8 in 16 bits. Rounding adds 2.
_MAX_PAIR = 126
_LEAST_PEAK = 1e-30  # For a row of zeros.
_MAX_OUTPUT_AXES = 3
# An xla.DotDimensionNumbers that contracts axis 1 of the left operand with axis 0 of the right.
_MATRIX_PRODUCT = b"\x0a\x01\x01\x12\x01\x00"


@dataclass(frozen=True, kw_only=True)
class Quantize(ModelPass):
    """Computes the products with constant weight matrices in int8, for a CPU.

    A weight gets one scale for each output channel. Each row of the other operand gets its own
    scale while the model runs, so nothing is calibrated, and no row affects another. Sums are exact
    in int32, and the result is float32 again. Convolutions, and products of two activations, stay.

    A layer is skipped if `compress_weights` would skip its weights. The variables that the model
    only reads are frozen, so the result is for inference only. Run `serve` first, and judge the
    result on real inputs: `tune --min_cosine` finds the layers to keep, and whether the pass pays.

    Options:
        kernel: 'onednn' is the faster on an x86 CPU with VNNI, and can be hundreds of times slower
            than float32 on another. 'xla' runs well on any, but compiles again for each new number
            of rows, and needs a flag of TF Serving.
        keep: Name scopes such as 'logits', or tensors such as 'dense/MatMul:0', that stay float32.
        min_bytes: A layer with smaller weights stays float32.
    """

    guarantee: ClassVar[Guarantee] = "approximate"

    kernel: Literal["onednn", "xla"]
    keep: Sequence[str] = ()
    min_bytes: int = 4096

    def run(self, model: Model, ctx: Context) -> None:
        if self.min_bytes < 0:
            raise UsageError(f"min_bytes must be at least 0, not {self.min_bytes}.")
        if not is_known_op(model, _KERNELS[self.kernel]):
            raise UsageError(
                f"The installed TensorFlow has no {_KERNELS[self.kernel]}, which "
                f"kernel='{self.kernel}' needs."
            )
        check_keep(model, self.keep)
        variables = count_variables(model)
        if variables:
            if not any(self._layers(frozen_copy(model), ctx)):
                return
            freeze_variables(model, ctx)
        rewriter = _Rewriter(self.kernel, ctx)
        for layer in list(self._layers(model, ctx)):
            with ctx.attempt(layer.node):
                rewriter.replace(layer)
        if rewriter.has_changed:
            ctx.warn(_NEEDS[self.kernel])
            _remove_float_weights(model)
        if count_variables(model) < variables:
            store_weights(model, ctx)

    def _layers(self, model: Model, report: Context) -> Iterator[_Layer]:
        ctx = report if report.model is model else Context(model)
        kept, encodings = kept_nodes(model, self.keep), dict[object, _Weights]()
        for node in (n for n in served_nodes(model) if n.op in ops.MATMULS | {"Einsum"}):
            try:
                if node in kept or not (found := _product_of(node, ctx)):
                    continue
                x, matrix = found
                ctx.require(matrix.dtype == np.float32, "it is not in float32")
                ctx.require(matrix.nbytes >= self.min_bytes, "its weights are below min_bytes")
                ctx.require(len(matrix) <= _MAX_TERMS, "its sums could overflow int32")
                ctx.require(ctx.is_local(node), "it is placed on an accelerator or another task")
                can_run = self.kernel == "xla" or not ctx.is_compiled(node)
                ctx.require(can_run, "XLA compiles it, which needs kernel='xla'")
                key = matrix.shape, hashlib.sha256(np.ascontiguousarray(matrix).data).digest()
                if key not in encodings:  # An unrolled layer has one weight in many products.
                    encodings[key] = _encoded(matrix, model, self.kernel)
            except Declined as refusal:
                report.skip(node, str(refusal))
            else:
                yield _Layer(node, x, encodings[key])


@dataclass(frozen=True, eq=False)
class _Weights:
    """The matrix `input_scales[:, None] * integers * output_scales`."""

    integers: Tensor
    input_scales: Array | None
    output_scales: Array
    error: float


class _Layer(NamedTuple):
    node: Node
    x: Value  # It counts as reshaped to rows of the weights' height.
    weights: _Weights


def _product_of(node: Node, ctx: Context) -> tuple[Value, Array] | None:
    forms = (ctx.linear(node.outputs[0], axes=n + 1) for n in range(_MAX_OUTPUT_AXES))
    form = next(filter(None, forms), None)
    return next(iter(form.terms.items())) if form else None


def _encoded(matrix: Array, model: Model, kernel: str) -> _Weights:
    height, width = matrix.shape
    if min(height, width) < 2:
        raise Declined("its weights are a vector")
    scratch, columns = scratch_of(model), ChannelAxis(1, are_summed=True)
    encoded = encode(scratch.hold(matrix), DType.INT8, columns, Need.NONE, scratch, np.inf)
    input_scales, output_scales = None, np.ones(width, np.float32)
    for scale in encoded.scales:
        if scale.shape == (height, 1):
            input_scales = scale.ravel()
        else:
            output_scales = output_scales * scale.ravel()
    integers, error = encoded.pieces[0], encoded.error
    if kernel == "onednn":
        by_row = 1 if input_scales is None else input_scales[:, None]
        exact = matrix / by_row / output_scales
        widening = np.maximum(_largest_pairs(exact) / _MAX_PAIR, 1).astype(np.float32)
        whole = round_to_integers(exact / widening, columns).clip(-INT8_MAX, INT8_MAX)
        integers, output_scales = scratch.hold(whole.astype(np.int8)), output_scales * widening
        restored = whole * by_row * output_scales
        error = float(np.abs(restored - matrix).max() / (np.abs(matrix).max() or 1))
    # Being lazy, it is stored once however many functions hold it.
    lazy = Tensor.lazy(DType.INT8, matrix.shape, integers.numpy)
    return _Weights(lazy, input_scales, output_scales, error)


def _largest_pairs(matrix: Array) -> Array:
    """For each column, the largest sum of two rows that the kernel multiplies at once."""
    sums: Array = np.abs(matrix[:-1:2] + matrix[1::2]).max(axis=0)
    return sums


def _remove_float_weights(model: Model) -> None:
    """Nodes still wait for what was the read of a variable, which would keep its value."""
    remove_dead_code(model)
    deps = ControlDeps(Effects.of(model))
    for read in [node for f in model.functions.values() for node in f.find("Identity")]:
        if not (read.consumers or deps.on(read)):
            move_waiters(read, [])
    prune(model, copies_shared=True)  # Keras 3 has two signatures that call one function.


class _Rewriter:
    def __init__(self, kernel: str, ctx: Context) -> None:
        self._kernel, self._ctx = kernel, ctx
        self._counted: set[_Weights] = set()
        self._constants: dict[tuple[Graph, _Weights], Value] = {}
        self._results: dict[Value, Value] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self._results)

    def replace(self, layer: _Layer) -> None:
        node, x, weights = layer
        ctx, b, old = self._ctx, Builder(node), node.outputs[0]
        x = self._results.get(x, x)
        height, width = weights.integers.shape
        if (ctx.shape(x).dims or ())[1:] != (height,):
            x = b.Reshape(x, [-1, height])
        if weights.input_scales is not None:
            x = b.Mul(x, weights.input_scales)
        integers = self._constants.get((node.graph, weights))
        # An earlier layer's constant may have taken over what that layer waited for.
        if integers is None or integers.node.control_inputs or node.graph.has_v1_control_flow:
            integers = b.constant(weights.integers, name="kernel_int8")
        product = _in_onednn if self._kernel == "onednn" else _in_xla
        y = product(b, x, integers, weights.output_scales)
        dims = ctx.require(ctx.dims(old), "its rank is not known")
        if dims[1:] != (width,):
            y = b.reshape(y, dims)
        name = node.name
        node.graph.replace(node, [y])
        self._results[old], self._constants[y.node.graph, weights] = y, integers
        ctx.count("layers quantized")
        ctx.record_error(name, weights.error)
        if weights not in self._counted:
            self._counted.add(weights)
            ctx.count("weight bytes before", 4 * height * width)
            ctx.count("weight bytes after", (height + 4) * width)


def _row_peaks(b: Builder, x: Value) -> Value:
    peaks: Value = b.Maximum(b.Max(b.Abs(x), 1, keep_dims=True), _LEAST_PEAK)
    return peaks


def _in_onednn(b: Builder, x: Value, integers: Value, scales: Array) -> Value:
    """The kernel has one range for its input, so the rows are brought into that, and back."""
    peaks, limits = _row_peaks(b, x), scales * INT8_MAX
    rows, _, _ = b.QuantizeV2(
        b.Mul(x, b.Reciprocal(peaks)),
        *(-1.0, 1.0),
        T=DType.QINT8,
        mode="SCALED",
        round_mode="HALF_TO_EVEN",
        narrow_range=True,
    )
    constants = (np.zeros_like(scales), np.float32(-1), np.float32(1), -limits, limits)
    operands = [rows, b.Bitcast(integers, type=DType.QINT8), *map(b.constant, constants)]
    (y,) = b._QuantizedMatMul(
        [],
        operands,
        name="QuantizedMatMul",
        T1=DType.QINT8,
        T2=DType.QINT8,
        Thost_outputs=[DType.FLOAT32],
        fused_ops=["BiasAdd", "Dequantize"],
    )
    # The op has no shape function.
    result: Value = b.Mul(b.EnsureShape(y, shape=[None, len(scales)]), peaks)
    return result


def _in_xla(b: Builder, x: Value, integers: Value, scales: Array) -> Value:
    def body(b: Builder, x: Value, integers: Value) -> Value:
        assert isinstance(b.graph, Function)
        b.graph.attrs.update({MUST_COMPILE: True, NO_INLINE: True})
        steps = b.RealDiv(_row_peaks(b, x), INT8_MAX)
        sums = b.XlaDotV2(
            b.Cast(b.Rint(b.RealDiv(x, steps)), DstT=DType.INT8),
            integers,
            dimension_numbers=_MATRIX_PRODUCT,
            precision_config=b"",
            preferred_element_type=DType.INT32,
        )
        steps = b.AddV2(steps, b.Sum(b.Sub(x, x), 1, keep_dims=True))  # XLA's Max skips a NaN.
        y: Value = b.Mul(b.Mul(b.Cast(sums, DstT=DType.FLOAT32), scales), steps)
        return y

    (y,) = b.call(body, x, integers, name="int8_product", **{MUST_COMPILE: True})
    result: Value = b.EnsureShape(y, shape=[None, len(scales)])
    return result
