"""Where two models begin to differ."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FirstDifference:
    """The first tensor of A that differs from its counterpart in B, on the way to an output."""

    tensor: str
    """Its address, as `inspect --find` prints it and `expose` takes it."""
    op: str
    function: str
    """The function that holds its node; empty in the top graph."""
    tensor_in_b: str
    op_in_b: str
    step: int | None
    """In a loop, the first step in which it differs, from 0."""
    max_absolute_error: float | None
    """None where the values are not numbers, or the shapes differ. Likewise the relative one."""
    max_relative_error: float | None
    reason: str
    call: str
    """The call in which it differs, in words."""
    last_equal: tuple[str, ...]
    """The nearest tensors before it that B has too. The cause lies after these."""
    different_weights: tuple[str, ...]
    """The operands of its node that do not come from the inputs, and differ."""


def difference_lines(found: FirstDifference) -> Iterator[str]:
    """One fact on each line."""
    step = "" if found.step is None else f", in step {found.step} of its loop"
    yield f"{found.tensor} ({found.op}){step}"
    if found.function:
        yield f"in the function {found.function}"
    if (found.tensor_in_b, found.op_in_b) != (found.tensor, found.op):
        yield f"in B: {found.tensor_in_b} ({found.op_in_b})"
    if found.max_absolute_error is not None:
        yield (
            f"abs. error {found.max_absolute_error:.3g}, "
            f"rel. error {found.max_relative_error or 0:.3g}"
        )
    yield f"{found.reason}, in {found.call}"
    yield from (f"other weights or sizes: {name}" for name in found.different_weights)
    yield from (f"still equal: {name}" for name in found.last_equal)
