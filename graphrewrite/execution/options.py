"""The options of a verification. `verify` describes them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from graphrewrite.errors import UsageError

if TYPE_CHECKING:
    from graphrewrite.execution.similarity import Thresholds

Feeds: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

DEFAULT_TIMEOUT = 120.0


@dataclass(frozen=True, kw_only=True)
class Options:
    """Raises `UsageError` for a value that is out of range."""

    feeds: Feeds | None = None
    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    allow_unsafe: bool = False
    op_libraries: Sequence[str | os.PathLike[str]] = ()
    locate: bool = False

    @property
    def floor(self) -> "Thresholds":
        """The least similarity that is asked for. It is false if none is."""
        from graphrewrite.execution.similarity import Thresholds  # `--help` does without NumPy.

        return Thresholds(self.min_cosine, self.min_top1)

    def __post_init__(self) -> None:
        for name in ("rtol", "atol"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a finite number of at least 0, not {value}.")
        for name in ("min_cosine", "min_top1"):
            value = getattr(self, name)
            if value is not None and not 0 <= value <= 1:
                raise UsageError(f"{name} must be between 0 and 1, such as 0.99, not {value}.")
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout}.")
        if self.seed < 0:
            raise UsageError(f"seed must be at least 0, not {self.seed}.")
