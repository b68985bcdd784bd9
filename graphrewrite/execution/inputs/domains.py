"""What is known about the values that an input accepts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphrewrite.execution.staging.interface import RankedDims


@dataclass(eq=False)
class Domain:
    """The values that an input accepts, and those of them that are worth trying."""

    limit: int | None = None  # Integers index something, so they lie in [0, limit).
    vocabulary: list[Any] = field(
        default_factory=list
    )  # The keys of the tables that it is used in.
    boundaries: list[Any] = field(default_factory=list)  # The constants that it is compared with.
    # Values that each select something else, such as another bucket. Any other is valid too.
    cases: list[Any] = field(default_factory=list)
    is_mask: bool = False  # Integers that are cast to floats and subtracted from 1.
    takes_large_ids: bool = False  # Integers that never serve as a size, a count or an index.
    is_tested_for_finiteness: bool = False  # The model expects NaN or infinity among them.
    shape: RankedDims | None = None  # What its readers demand, where the interface leaves it open.
    encoding: "Encoding | None" = None  # How its strings are parsed.

    @property
    def is_unconstrained(self) -> bool:
        """Whether its numbers are neither indices, keys nor a mask."""
        return self.limit is None and not self.vocabulary and not self.is_mask

    @property
    def variety(self) -> int:
        """How many indices, words or cases there are to go through; 0 if it has none."""
        match self.encoding:
            case Words(word):
                return word.variety
            case Example(features, sequences):
                return max((each.domain.variety for each in (*features, *sequences)), default=0)
            case Fields(columns):
                return max((domain.variety for _, domain in columns), default=0)
        return self.limit or len(self.vocabulary) + len(self.cases)

    def parts(self, dtype: np.dtype[Any]) -> Iterator[tuple[np.dtype[Any], "Domain"]]:
        """Itself, or else the domains of the values that its strings encode, with their dtypes."""
        match self.encoding:
            case None:
                yield dtype, self
            case Words(inner) | Base64(inner):
                yield from inner.parts(dtype)
            case Example(features, sequences):
                for feature in (*features, *sequences):
                    yield from feature.domain.parts(feature.dtype)
            case Fields(columns):
                for column_dtype, column in columns:
                    yield from column.parts(column_dtype)


@dataclass(frozen=True)
class Feature:
    """One feature of a tf.Example."""

    key: bytes
    dtype: np.dtype[Any]
    domain: Domain
    count: int = 1
    repeats: bool = False  # It holds any multiple of `count` values.
    optional: bool = False


@dataclass(frozen=True)
class Example:
    """A tf.Example, or with `sequences` a tf.SequenceExample."""

    features: tuple[Feature, ...]
    sequences: tuple[Feature, ...] = ()


@dataclass(frozen=True)
class Image:
    """An encoded image."""

    codec: str
    channels: int


@dataclass(frozen=True)
class Wav:
    """A WAV file."""

    channels: int
    samples: int


@dataclass(frozen=True)
class Base64:
    """Web-safe base64 of another string."""

    content: Domain


@dataclass(frozen=True)
class Raw:
    """The bytes of an array of numbers."""

    dtype: np.dtype[Any]
    count: int | None


@dataclass(frozen=True)
class Fields:
    """Values as text with a separator between them: a CSV record, or one number."""

    columns: tuple[tuple[np.dtype[Any], Domain], ...]
    separator: bytes = b","


@dataclass(frozen=True)
class Words:
    """Tokens with a separator between them."""

    word: Domain
    separator: bytes = b" "


Encoding: TypeAlias = Example | Image | Wav | Base64 | Raw | Fields | Words


@dataclass(frozen=True)
class Sparse:
    """Three inputs, by name, that form one sparse tensor."""

    indices: str
    values: str
    dense_shape: str | None  # In a graph file, what nothing reads is no input.
    shape: RankedDims | None = None

    @property
    def structure(self) -> tuple[str, ...]:
        """The inputs that hold no values."""
        return (self.indices,) if self.dense_shape is None else (self.indices, self.dense_shape)


@dataclass(frozen=True)
class Ragged:
    """Inputs, by name, that form one ragged tensor. The outermost row splits come first."""

    values: str
    splits: tuple[str, ...]

    @property
    def structure(self) -> tuple[str, ...]:
        """The inputs that hold no values."""
        return self.splits
