from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Shape,
    UsageError,
    Value,
    ancestors,
    ops,
)
from graphrewrite.ir.saved_model.endpoint_io import IOTensor
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.types.shapes import completed
from graphrewrite.passes.serving._endpoints import find_key, update_endpoint

_CHANNELS = (1, 3)
_LUMA = (0.299, 0.587, 0.114)  # The weights with which the JPEG and PNG decoders make grey.
_MIN_LEVELS = 8  # A scale that leaves fewer integers was meant for a float input.


@dataclass(frozen=True, kw_only=True)
class _Images:
    """The batch of pixels that an input takes."""

    layout: Literal["NHWC", "NCHW", "NHW"]
    batch: int | None
    height: int
    width: int
    channels: int
    dtype: DType


@dataclass(frozen=True, kw_only=True)
class DecodeImages(ModelPass):
    """Makes an input of pixels take a batch of encoded JPEG, PNG, GIF or BMP images.

    The input keeps its key, in every signature that has it, and becomes a vector of strings. The
    images may differ in size and format. Each is decoded to the input's 1 or 3 channels, cropped,
    resized as by `tf.image.resize`, multiplied by `scale`, and `offset` is added. Pixels start in
    0 to 255 and in RGB order. An animation gives its first frame; transparency and EXIF rotation
    are ignored. For an integer input the result is rounded, and a scale and offset that its type
    cannot hold are refused.

    The input's shape is `[batch, height, width, channels]`, `[batch, channels, height, width]` or,
    for grey images, `[batch, height, width]`.

    Options:
        input: The key of the input; in a bare graph, its node.
        size: `[height, width]`, or one number for both. By default, those of the input.
        scale: The factor for each pixel, such as 0.00392157 for 1/255, or one for each channel.
        offset: What is added after scaling: a number, or one for each channel.
        crop: Takes the largest central part that has the model's aspect ratio, and of it this share
            of each side. ImageNet models use 0.875. By default the whole image is stretched to fit.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    input: str
    size: int | Sequence[int] | None = None
    scale: float | Sequence[float] = 1.0
    offset: float | Sequence[float] = 0.0
    crop: float | None = None

    def run(self, model: Model, ctx: Context) -> None:
        if self.crop is not None and not 0 < self.crop <= 1:
            raise UsageError(f"crop must be above 0 and at most 1, not {self.crop}.")
        found = find_key(model, "inputs", self.input)
        wanted = {tensor.values[0]: self._images(tensor) for tensor in found.values()}
        for images in wanted.values():
            self._check_scaling(images)
        for pixels, images in wanted.items():
            keys = {e.key: e.key_for(self.input) for e, t in found.items() if t.values[0] is pixels}
            self._check_unshared(model, pixels, keys)
            self._replace(model, pixels, images, keys)

    def _images(self, tensor: IOTensor) -> _Images:
        dtype, shape = tensor.values[0].dtype, completed(tensor.shape, tensor.values[0].shape)
        refusal = f"The input '{self.input}' is {dtype}{shape}, not a batch of images"
        if dtype is None or not (dtype.is_floating or dtype.is_integer):
            raise UsageError(f"{refusal}.")
        layout: Literal["NHWC", "NCHW", "NHW"]
        match shape.dims or (None,) * (4 if shape.dims is None else 0):
            case (batch, height, width, channels) if channels in _CHANNELS:
                layout = "NHWC"
            case (batch, channels, height, width) if channels in _CHANNELS:
                layout = "NCHW"
            case (batch, height, width, None):
                layout, channels = "NHWC", None
            case (batch, height, width) if width not in _CHANNELS:
                layout, channels = "NHW", 1
            case _:
                raise UsageError(f"{refusal} with 1 or 3 channels.")
        height, width = self._size(height, width)
        return _Images(
            layout=layout,
            batch=batch,
            height=height,
            width=width,
            channels=channels or 3,
            dtype=dtype,
        )

    def _size(self, height: int | None, width: int | None) -> Sequence[int]:
        if self.size is None:
            if height is None or width is None:
                raise UsageError(f"The input '{self.input}' has no fixed size, so give `size`.")
            return height, width
        size = [self.size] * 2 if isinstance(self.size, int) else list(self.size)
        if len(size) != 2 or min(size) < 1:
            raise UsageError(f"size must be a positive height and width, not {self.size}.")
        if height not in (None, size[0]) or width not in (None, size[1]):
            raise UsageError(
                f"size is {size}, but '{self.input}' takes images of {Shape([height, width])}."
            )
        return size

    def _check_scaling(self, images: _Images) -> None:
        for name, given in (("scale", self.scale), ("offset", self.offset)):
            if np.shape(given) not in ((), (images.channels,)):
                raise UsageError(
                    f"{name} is {given}, but '{self.input}' needs one number, or a list with one "
                    f"for each channel, of which it has {images.channels}."
                )
            if not np.all(np.abs(given) <= np.finfo(np.float32).max):
                raise UsageError(f"{name} must be finite.")
        if not images.dtype.is_integer:
            return
        ends = np.add([[0], [255]] * np.asarray(self.scale, float), self.offset)
        limits, levels = np.iinfo(images.dtype.numpy), np.ptp(ends, axis=0)
        is_outside = ends.round().min() < limits.min or ends.round().max() > limits.max
        if is_outside or 0 < levels.max() < _MIN_LEVELS:
            raise UsageError(
                f"With this scale and offset the pixels lie in {ends.min():g} to {ends.max():g}, "
                f"which the {images.dtype} input '{self.input}' cannot hold. It takes whole "
                f"numbers from {limits.min} to {limits.max}."
            )

    def _check_unshared(self, model: Model, pixels: Value, edited: Collection[str | None]) -> None:
        for endpoint in endpoints_of(model):
            if pixels in endpoint.top.output_values:
                raise UsageError(f"The input '{self.input}' is also an output of {endpoint}.")
            if endpoint.key not in edited and pixels.node in ancestors(endpoint.top.nodes):
                raise UsageError(
                    f"The tensor of '{self.input}' is also used by {endpoint}, without that key. "
                    "Drop that one first, with keep_signatures."
                )

    def _replace(
        self, model: Model, pixels: Value, images: _Images, keys: dict[str | None, str]
    ) -> None:
        graph, b = model.graph, Builder(model.graph)
        name = f"{pixels.node.name}_encoded"
        encoded = b.Placeholder(dtype=DType.STRING, shape=Shape([images.batch]), name=name)
        (decoded,) = b.call(
            lambda b, encoded: self._pixels(b, encoded, images), encoded, name="decode_images"
        )
        for signature, key in keys.items():
            update_endpoint(model, signature, inputs={key: None})
        pixels.redirect(decoded)
        if not pixels.node.use_count and not pixels.node.is_pinned:
            graph.remove(pixels.node, drop_bookkeeping=True)
        elif pixels.node.op == "Placeholder":  # Something waits for it, and nobody will feed it.
            pixels.node.become("Identity", [decoded])
            if None in keys and not pixels.node.is_pinned:
                pixels.node.name = pixels.node.graph.unique_name(
                    f"{decoded.node.name}/{pixels.node.name}"
                )
        for signature, key in keys.items():
            update_endpoint(model, signature, inputs={key: encoded})

    def _pixels(self, b: Builder, encoded: Value, images: _Images) -> Value:
        pixels = _decode_batch(b, encoded, images, self.crop)
        if np.any(np.not_equal(self.scale, 1)):
            pixels = b.Mul(pixels, np.asarray(self.scale, np.float32))
        if np.any(self.offset):
            pixels = b.AddV2(pixels, np.asarray(self.offset, np.float32))
        if images.layout == "NCHW":
            pixels = b.Transpose(pixels, [0, 3, 1, 2])
        elif images.layout == "NHW":
            pixels = b.Squeeze(pixels, squeeze_dims=[3])
        if images.dtype.is_integer:
            pixels = b.Round(pixels)
        return pixels if images.dtype is DType.FLOAT32 else b.Cast(pixels, DstT=images.dtype)


def _decode_batch(b: Builder, encoded: Value, images: _Images, crop: float | None) -> Value:
    """float32 pixels, as `[batch, height, width, channels]`."""
    one = [images.height, images.width, images.channels]
    count = b.Size(encoded)

    def step(b: Builder, index: Value, done: Value) -> list[Value]:
        image = _decode(b, b.GatherV2(encoded, index, 0), images.channels)
        if crop is not None:
            image = _central_part(b, image, images, crop)
        resized = b.ResizeBilinear(b.ExpandDims(image, 0), one[:2], half_pixel_centers=True)
        return [b.AddV2(index, 1), b.TensorListSetItem(done, index, b.Reshape(resized, one))]

    _, done = b.while_loop(
        lambda b, index, _: b.Less(index, count),
        step,
        [0, b.TensorListReserve(one, count, element_dtype=DType.FLOAT32)],
        name="decode_each_image",
        output_shapes=[(), ()],
        **{ops.LOWERED: True},  # Only a lowered loop runs its iterations in parallel.
    )
    return b.Reshape(b.TensorListStack(done, one, element_dtype=DType.FLOAT32), [-1, *one])


def _central_part(b: Builder, image: Value, images: _Images, share: float) -> Value:
    whole, wanted = b.Slice(b.Shape(image), [0], [2]), [float(images.height), float(images.width)]
    factor = b.Mul(b.Min(b.RealDiv(b.Cast(whole, DstT=DType.FLOAT64), wanted), 0), share)
    size = b.Maximum(b.Cast(b.Round(b.Mul(factor, wanted)), DstT=DType.INT32), 1)
    start = b.FloorDiv(b.Sub(whole, size), 2)
    part: Value = b.Slice(image, b.ConcatV2([start, [0]], 0), b.ConcatV2([size, [-1]], 0))
    return part


def _decode(b: Builder, data: Value, channels: int) -> Value:
    def decode(b: Builder, channels: int) -> Value:
        image = b.DecodeImage(data, channels=channels, expand_animations=False)
        return b.Cast(image, DstT=DType.FLOAT32)

    if channels == 3:
        return decode(b, 3)
    # TensorFlow does not decode a GIF, or a BMP in colour, to grey.
    needs_colour = b.Any(b.Equal(b.Substr(data, 0, 2), ["GI", "BM"]), 0)
    (grey,) = b.cond(
        needs_colour,
        lambda b: b.Round(b.Sum(b.Mul(decode(b, 3), _LUMA), -1, keep_dims=True)),
        lambda b: decode(b, 1),
        name="decode_to_grey",
    )
    return grey
