"""Warnings about what TensorFlow Serving expects of a model's interface."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path

from graphrewrite.ir.core.module import source_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.endpoints import Endpoint
from graphrewrite.pipeline.context import Context

DEFAULT_SIGNATURE = "serving_default"

_WARM_UP = Path("assets.extra", "tf_serving_warmup_requests")
_METHODS_WITH_FIXED_KEYS = ("tensorflow/serving/classify", "tensorflow/serving/regress")


def warn_of_warm_up(ctx: Context, names: Iterable[str]) -> None:
    """Warns if the warm-up requests may use one of these signature, input or output keys."""
    if used := _used_by_warm_up(ctx.model, sorted(set(names))):
        ctx.warn(
            f"The warm-up requests in {_WARM_UP.as_posix()} were recorded for the old "
            f"{', '.join(map(repr, used))}. TensorFlow Serving does not load a model whose warm-up "
            "fails, so record them again or delete the file."
        )


def warn_of_lost_signatures(ctx: Context, keys: Iterable[str]) -> None:
    """Call it after the edit."""
    keys = list(keys)
    warn_of_warm_up(ctx, keys)
    if DEFAULT_SIGNATURE in keys and DEFAULT_SIGNATURE not in ctx.model.signatures:
        ctx.warn(f"Without '{DEFAULT_SIGNATURE}', every request has to name its signature.")


def has_fixed_keys(endpoint: Endpoint) -> bool:
    return endpoint.method_name in _METHODS_WITH_FIXED_KEYS


def warn_of_fixed_keys(ctx: Context, endpoints: Iterable[Endpoint]) -> None:
    for endpoint in filter(has_fixed_keys, endpoints):
        ctx.warn(
            f"The keys of {endpoint} are no longer those that the Classify and Regress calls of "
            "TensorFlow Serving need. Call it with Predict."
        )


def _used_by_warm_up(model: Model, names: list[str]) -> list[str]:
    source = source_of(model)
    if source.folder is None or _WARM_UP not in source.side_files:
        return []
    try:
        with (
            (source.folder / _WARM_UP).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as requests,
        ):
            # The records are not compressed. A request that names no signature means the default.
            return [n for n in names if n == DEFAULT_SIGNATURE or requests.find(_field(n)) >= 0]
    except (OSError, ValueError):  # It is empty, or the writer will report it.
        return []


def _field(text: str) -> bytes:
    """A string as protobuf stores it, after its length where that takes one byte."""
    data = text.encode()
    return bytes([len(data)]) + data if len(data) < 0x80 else data
