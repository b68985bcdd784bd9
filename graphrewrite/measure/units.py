"""Measurements as text."""

from collections.abc import Mapping

from graphrewrite.display import listed

_LISTED_INPUTS = 6


def rounded(value: float) -> str:
    """With three significant digits, but never an exponent for a large value."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{rounded(seconds)} s"
    return f"{rounded(seconds * 1e3)} ms" if seconds >= 1e-4 else f"{seconds * 1e3:.3f} ms"


def describe_call(signature: str | None, input_shapes: Mapping[str, tuple[int, ...]]) -> str:
    called = "the graph" if signature is None else f"signature {signature!r}"
    inputs = [f"{name!r} {list(shape)}" for name, shape in input_shapes.items()]
    return f"Called {called} with {listed(inputs, _LISTED_INPUTS) or 'no inputs'}."
