from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphrewrite import Builder, Context, Declined, Graph, GraphPass, Guarantee, Node, Rules, rule
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.lowering._complex import lower_complex
from graphrewrite.passes.lowering._fourier import transform
from graphrewrite.passes.lowering._shared import operands

_LEAST_MEL_ENERGY = 1e-12


@dataclass(frozen=True, kw_only=True)
class LowerSignalOps(GraphPass):
    """Rewrites Fourier transforms and audio features as matrix products of real numbers.

    It knows RFFT, IRFFT, FFT and IFFT of a constant length, the complex arithmetic and
    rearrangements between them and a real result, AudioSpectrogram, and Mfcc with a constant sample
    rate. The batch and the number of frames stay free.

    A bin's rounding error is relative to the largest bin of its frame, as in any float32 transform;
    AudioSpectrogram's own kernel computes in float64. Magnitudes are squared on the way, so they
    must stay below 1e19. Complex inputs and outputs stay.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([_mfcc, _spectrogram]).run(graph, ctx)
        lower_complex(graph, ctx)


@rule("AudioSpectrogram", guarantee="inference")
def _spectrogram(node: Node, ctx: Context) -> None:
    b, (audio,) = Builder(node), operands(node, ctx)
    size, stride = node.attrs["window_size"], node.attrs["stride"]
    ctx.require(size > 1 and stride > 0, "its window or its stride is too small")
    dims = ctx.dims(audio) or ()
    ctx.require(len(dims) == 2, "its audio is not known to be a matrix")
    # tf2onnx rounds an integer quotient toward zero, so the dividend must not be negative.
    count = b.FloorDiv(b.Sub(b.Maximum(b.size(dims[0]), size - stride), size - stride), stride)
    starts = b.Mul(b.Range(0, count, 1), stride)
    positions = b.AddV2(b.ExpandDims(starts, 1), np.arange(size, dtype=np.int32))
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)
    frames = b.Mul(b.GatherV2(b.Transpose(audio, [1, 0]), positions, 1), hann)
    length = 1 << (size - 1).bit_length()
    real, imag = transform(b, (frames, None), size, length, length // 2 + 1, ctx)
    power = b.AddV2(b.Square(real), b.Square(imag))
    node.forward(power if node.attrs["magnitude_squared"] else b.Sqrt(power))
    ctx.count("AudioSpectrogram")


@rule("Mfcc", guarantee="inference")
def _mfcc(node: Node, ctx: Context) -> None:
    b, (power, rate) = Builder(node), operands(node, ctx)
    ctx.require(isinstance(rate.literal, int) and rate.literal > 0, "its sample rate varies")
    *outer, bins = ctx.dims(power) or (None,)
    if not isinstance(bins, int) or bins < 2:
        raise Declined("its number of bins is unknown")
    channels, count = node.attrs["filterbank_channel_count"], node.attrs["dct_coefficient_count"]
    ctx.require(0 < count <= channels, "it has more coefficients than channels")
    filters = _mel_filters(node, bins, rate.literal, ctx)
    energies = b.MatMul(b.Sqrt(b.Reshape(power, [-1, bins])), filters)
    angles = np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(count))
    cosines = math.sqrt(2 / channels) * np.cos(angles)
    cepstra = b.MatMul(b.Log(b.Maximum(energies, _LEAST_MEL_ENERGY)), cosines)
    node.forward(b.reshape(cepstra, [*outer, count]))
    ctx.count("Mfcc")


def _mel_filters(node: Node, bins: int, rate: int, ctx: Context) -> Array:
    """Triangles whose peaks are evenly spaced in mels, as a column for each channel."""
    lower, upper = node.attrs["lower_frequency_limit"], node.attrs["upper_frequency_limit"]
    bin_width = rate / 2 / (bins - 1)
    first, last = int(1.5 + lower / bin_width), int(upper / bin_width)
    ctx.require(0 <= lower < upper and last < bins, "its frequencies lie outside the spectrum")
    edges = np.linspace(_mels(lower), _mels(upper), node.attrs["filterbank_channel_count"] + 2)
    distances = np.abs(_mels(np.arange(bins) * bin_width)[:, None] - edges[1:-1])
    filters: Array = np.maximum(0, 1 - distances / (edges[1] - edges[0]))
    filters[:first] = filters[last + 1 :] = 0
    return filters


def _mels(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)
