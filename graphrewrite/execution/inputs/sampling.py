"""Draws random values from a domain."""

import base64
import enum
import io
import itertools
import math
import struct
import wave
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphrewrite.execution.inputs import domains
from graphrewrite.execution.inputs.domains import Domain, Feature
from graphrewrite.runtime import schema
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.messages import Array

_WORDS = (b"the", b"a", b"Graph", b"tensor", b"7", b"x-ray", "na\u00efve".encode(), b"OK!")
# The first has a little of everything, since an input may have room for only one.
_UNUSUAL_TEXTS = tuple(
    text.encode()
    for text in (
        " \t\u00c9COLE  Stra\u00dfe, \u6771\u4eac!\u00a0\n",
        "two words",
        "\u0393\u0395\u0399\u0386 \U0001f600",
        " ",
        "e\u0301 \ufb01\r\n",
    )
)
_SMALL_INTEGERS = 8
_LARGE = 30
_MAX_SWEPT = 2**16
_SAMPLE_RATE = 16000


class Distribution(enum.Enum):
    """The kinds of random values, each for faults that the others would miss."""

    POSITIVE = enum.auto()  # Floats up to 1, and False: what the most models accept.
    NEGATIVE = enum.auto()  # And True.
    MIXED = enum.auto()  # Both signs; unknown words and missing features now and then.
    LARGE = enum.auto()  # Both signs, and an offset for each example and channel.
    MASK = enum.auto()  # Rows of ones, padded with zeros.
    PIXELS = enum.auto()  # Numbers of the size that a model for unscaled images expects.
    SWEEP = enum.auto()  # Every index, word or case in turn.
    UNUSUAL = enum.auto()  # Whitespace, non-ASCII text, and ids that need all their bits.


@dataclass(frozen=True)
class Near:
    """Values at a level (side 0), or just below (-1) or above (1) it."""

    level: float | bytes
    side: int = 0


@dataclass(frozen=True)
class Planted:
    """A value that takes the place of about half of those drawn."""

    value: float | bytes
    columns: Sequence[int] | None = None  # The only indices of the last axis that get it.


@dataclass(frozen=True)
class Sampler:
    """Draws arrays from one distribution."""

    rng: np.random.Generator
    distribution: Distribution | Near
    extent: int  # The size of whatever has no size of its own: a list of features, an image.
    integers: range | None  # The only integers that the model was found to accept.
    encode_image: Callable[[Array, str], bytes]
    planted: Mapping[Domain, Planted] = field(default_factory=dict)
    _has_planted: set[Domain] = field(default_factory=set)
    # The position of each sweep, so that a record continues where the last one stopped.
    _sweeps: dict[Domain, Iterator[int]] = field(default_factory=dict)

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...], domain: Domain) -> Array:
        """Random values that lie in the domain."""
        count = math.prod(shape)
        if dtype.kind == "O":
            return np.array(self._strings(count, domain), dtype=object).reshape(shape)
        if self._sweeps_cases(domain):
            values = np.array(self._keys(count, domain.vocabulary + domain.cases, (), domain))
        elif len(shape) > 1 and self._draws_mask(domain):
            values = self._mask(shape)
        elif dtype.kind == "b":
            values = self._booleans(count)
        elif self.distribution is Distribution.UNUSUAL and domain.takes_large_ids:
            values = self._large_ids(count, dtype)
        elif dtype.kind in "iu" or domain.limit is not None:
            values = self._integers(count, domain, is_image=dtype == np.uint8 and len(shape) > 1)
            values = np.abs(values) if dtype.kind == "u" else values
        elif dtype.kind == "c":
            values = self._floats(shape) + 1j * self._floats(shape)
        else:
            values = self._floats(shape)
        with np.errstate(all="ignore"):
            return self._plant(values.reshape(shape), domain).astype(dtype)

    def _plant(self, values: Array, domain: Domain) -> Array:
        if domain not in self.planted or not values.size:
            return values
        planted = self.planted[domain]
        chosen = np.asarray(self.rng.random(values.shape) < 0.5)
        if domain not in self._has_planted:  # Chance must not leave it out of a small input.
            self._has_planted.add(domain)
            chosen.flat[(planted.columns or [0])[0]] = True
        if planted.columns is not None:
            chosen &= np.isin(np.arange(values.shape[-1]), planted.columns)
        return np.where(chosen, np.array(planted.value, values.dtype), values)

    def _sweeps_cases(self, domain: Domain) -> bool:
        return (
            self.distribution is Distribution.SWEEP and bool(domain.cases) and domain.limit is None
        )

    def _draws_mask(self, domain: Domain) -> bool:
        return self.distribution is Distribution.MASK or (
            domain.is_mask and isinstance(self.distribution, Distribution)
        )

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """The first row is full, and none is empty."""
        lengths = self.rng.integers(1, max(shape[-1], 1) + 1, (math.prod(shape[:-1]), 1))
        lengths[:1] = shape[-1]
        return np.arange(shape[-1]) < lengths

    def _booleans(self, count: int) -> Array:
        if self.distribution is Distribution.MIXED:
            return self.rng.random(count) < 0.5
        is_true = (
            self.distribution.level
            if isinstance(self.distribution, Near)
            else self.distribution is Distribution.NEGATIVE
        )
        return np.full(count, bool(is_true))

    def _floats(self, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        match self.distribution:
            case Distribution.LARGE:
                ends = [
                    size if axis in (0, len(shape) - 1) else 1 for axis, size in enumerate(shape)
                ]
                return _LARGE * (self.rng.standard_normal(shape) + self.rng.standard_normal(ends))
            case Distribution.MIXED:
                return self.rng.standard_normal(count)
            case Distribution.PIXELS:
                return self.rng.uniform(-128, 255, count)
            case Near(int() | float() as level, side):
                return level + side * (abs(level) or 1) * self.rng.uniform(0.002, 0.05, count)
        return self.rng.uniform(0.05, 1, count) * (
            -1 if self.distribution is Distribution.NEGATIVE else 1
        )

    def _integers(self, count: int, domain: Domain, *, is_image: bool) -> Array:
        if isinstance(self.distribution, Near) and not isinstance(self.distribution.level, bytes):
            value = int(self.distribution.level) + self.distribution.side
            if abs(value) < 2**63 and (domain.limit is None or 0 <= value < domain.limit):
                return np.full(count, value)
        if keys := [key for key in domain.vocabulary if isinstance(key, int)]:
            return np.array(self._keys(count, keys, range(_SMALL_INTEGERS), domain), dtype=np.int64)
        if self.integers is not None:
            size = min(len(self.integers), domain.limit or len(self.integers))
            return self.integers.start + self._indices(count, size, domain)
        if domain.limit is not None:
            return self._indices(count, domain.limit, domain)
        if is_image or self.distribution is Distribution.PIXELS:
            return self.rng.integers(0, 256, count)
        low = -_SMALL_INTEGERS if self.distribution is Distribution.MIXED else 1
        values = self.rng.integers(low, _SMALL_INTEGERS, count)
        return -values if self.distribution is Distribution.NEGATIVE else values

    def _large_ids(self, count: int, dtype: np.dtype[Any]) -> Array:
        """In turn beyond what a float64, an int32 and a float32 hold, as far as the dtype goes."""
        bounds = [min(2**bits, int(np.iinfo(dtype).max)) for bits in (62, 40, 30)]
        highs = np.resize(bounds, count)
        return self.rng.integers(highs // 2, highs) | 1

    def _indices(self, count: int, limit: int, domain: Domain) -> Array:
        if self.distribution is not Distribution.SWEEP:
            return self.rng.integers(0, limit, count)
        if domain not in self._sweeps:
            order = self.rng.choice(limit, min(limit, _MAX_SWEPT), replace=False)
            self._sweeps[domain] = itertools.cycle(order.tolist())
        return np.fromiter(self._sweeps[domain], np.int64, count)

    def _keys(
        self, count: int, known: Sequence[Any], unknown: Sequence[Any], domain: Domain
    ) -> list[Any]:
        keys = [known[index] for index in self._indices(count, len(known), domain)]
        return [self._pick(unknown) if self._occasionally() else key for key in keys]

    def _strings(self, count: int, domain: Domain) -> list[bytes]:
        if domain.encoding is not None:
            return [self._encode(domain.encoding) for _ in range(count)]
        if isinstance(self.distribution, Near) and isinstance(self.distribution.level, bytes):
            return [self.distribution.level] * count
        known = [key for key in domain.vocabulary if isinstance(key, bytes)]
        if self.distribution is Distribution.UNUSUAL:
            return self._unusual_strings(count, known)
        known += domain.cases if self._sweeps_cases(domain) else ()
        words = np.array(self._keys(count, known or _WORDS, _WORDS, domain), object)
        return list(self._plant(words, domain))

    def _unusual_strings(self, count: int, known: Sequence[bytes]) -> list[bytes]:
        """With a vocabulary, they include its words as only normalization would find them."""
        texts = list(_UNUSUAL_TEXTS)
        if known:
            word = self._pick([word for word in known if not word.isascii()] or known)
            upper = word.decode(errors="replace").upper().encode()
            texts[:0] = [b" %b\t" % upper, b" %b " % word, upper]
        return list(itertools.islice(itertools.cycle(texts), count))

    def _encode(self, encoding: domains.Encoding) -> bytes:
        match encoding:
            case domains.Example():
                return self._example(encoding)
            case domains.Image(codec, channels):
                side = self.extent if self.extent > 8 else self.extent * 16
                pixels = self.rng.integers(0, 256, (side, side, channels), dtype=np.uint8)
                return _bitmap(pixels) if codec == "bmp" else self.encode_image(pixels, codec)
            case domains.Wav(channels, samples):
                return self._wav(channels, samples)
            case domains.Base64(content):
                return base64.urlsafe_b64encode(self._strings(1, content)[0])
            case domains.Raw(dtype, count):
                return self.array(dtype, (count or self.extent,), Domain()).tobytes()
            case domains.Fields(columns, separator):
                values = [self.array(dtype, (), domain).item() for dtype, domain in columns]
                return separator.join(v if isinstance(v, bytes) else b"%r" % v for v in values)
            case domains.Words(word, separator):
                return separator.join(self._strings(self.extent, word))

    def _example(self, encoding: domains.Example) -> bytes:
        # An Example is a SequenceExample without lists: both keep their features in field 1.
        example = schema.SequenceExample()
        example.context.SetInParent()
        for feature in encoding.features:
            if not (feature.optional and self._occasionally()):
                self._fill(example.context.feature[feature.key], feature)
        for feature in encoding.sequences:
            for _ in range(self.extent):
                self._fill(example.feature_lists.feature_list[feature.key].feature.add(), feature)
        return example.SerializeToString(deterministic=True)

    def _fill(self, message: Proto, feature: Feature) -> None:
        count = feature.count * (self.extent if feature.repeats else 1)
        kind = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}[feature.dtype.kind]
        values = self.array(feature.dtype, (count,), feature.domain)
        getattr(message, kind).value.extend(values.tolist())

    def _wav(self, channels: int, samples: int) -> bytes:
        time = np.arange(samples)[:, None] / _SAMPLE_RATE
        tone = np.sin(2 * np.pi * self.rng.uniform(100, 2000, channels) * time)
        sound = 0.3 * tone + self.rng.uniform(-0.1, 0.1, tone.shape)
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setparams((channels, 2, _SAMPLE_RATE, samples, "NONE", ""))
            file.writeframes((sound * 2**15).astype(np.int16).tobytes())
        return buffer.getvalue()

    def _occasionally(self) -> bool:
        return self.distribution is Distribution.MIXED and self.rng.random() < 0.25

    def _pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self.rng.integers(len(choices)))]


def _bitmap(pixels: Array) -> bytes:
    """A BMP file, which TensorFlow can read but not write."""
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (0, -width * channels % 4))).tobytes()
    info = struct.pack("<IiiHH24x", 40, width, height, 1, 8 * channels)
    return struct.pack("<2sI4xI", b"BM", 54 + len(rows), 54) + info + rows
