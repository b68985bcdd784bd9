"""Copies of a model that round differently, as a right rewrite may.

Where two scores are all but equal, rounding decides which one wins an argmax or a place among the
detections. No tolerance covers that, but such a copy can show that A could have given B's answer.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphrewrite import ops
from graphrewrite.errors import EditError, ModelError
from graphrewrite.execution.staging.copies import counterpart, reopened
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.writers.saving import save

# The most that each pair of copies moves a sum, in units of the last place.
_AMPLITUDES = (16, 32, 8, 16, 32)
_SATURATING = ("Sigmoid", "Tanh", "Erf")


def rounding_variants(stage: Stage, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Pairs of copies that err in opposite directions, so that one of the two flips a near tie.

    Each pair takes the place of the one before it.
    """
    sums = stage.whole.find(*ops.CONTRACTIONS)
    sums = [node for node in sums if node.outputs[0].dtype in (DType.FLOAT32, DType.FLOAT64)]
    paths = folder / "rounded_up", folder / "rounded_down"
    for seed, amplitude in enumerate(_AMPLITUDES if sums else ()):
        try:
            for path, sign in zip(paths, (1, -1), strict=True):
                copy = reopened(stage.model)
                for number, node in enumerate(sums):
                    _add_noise(counterpart(node, copy), sign * amplitude, (seed, number))
                save(copy, path, overwrite=True)
        except (EditError, ModelError):  # A model too broken to edit may still run.
            return
        yield paths


def with_shifted_functions(stage: Stage, folder: Path) -> Path | None:
    """A copy in which sigmoid, tanh and erf are off by the last bit of 1, however small they are.

    ONNX Runtime's sigmoid is no more exact than that, so a closed gate has few right digits.
    """
    nodes = [n for n in stage.whole.find(*_SATURATING) if n.outputs[0].dtype is DType.FLOAT32]
    if not nodes:
        return None
    try:
        copy = reopened(stage.model)
        for node in nodes:
            _shift(counterpart(node, copy))
        save(copy, path := folder / "shifted", overwrite=True)
    except (EditError, ModelError):
        return None
    return path


def _shift(node: Node) -> None:
    uses = list(node.outputs[0].uses)
    last_bit = _add_after(node, "Const", value=np.finfo(np.float32).eps)
    shifted = _add_after(node, "AddV2", node.outputs[0], last_bit)
    for reader, index in uses:
        reader.set_input(index, shifted)


def _add_after(node: Node, op: str, *inputs: Value, **attrs: Any) -> Value:
    # In a TF1 loop, a constant needs the control edge to share the node's frame.
    after = () if inputs else [node]
    return node.graph.add(op, inputs, attrs=attrs, control_inputs=after).outputs[0]


def _add_noise(node: Node, amplitude: int, seed: tuple[int, int]) -> None:
    add, exact = partial(_add_after, node), node.outputs[0]
    uses = list(exact.uses)
    number = np.float32 if exact.dtype is DType.FLOAT32 else np.float64
    key = add("Const", value=np.array(seed, np.int32))
    uniform = add("StatelessRandomUniform", add("Shape", exact), key, dtype=exact.dtype)
    centered = add("Sub", uniform, add("Const", value=number(0.5)))
    width = add("Const", value=number(2 * amplitude * np.finfo(number).eps))
    noisy = add("AddV2", exact, add("Mul", exact, add("Mul", centered, width)))
    # A whole number is likely a count, which comes out the same in any order.
    result = add("SelectV2", add("Equal", exact, add("Floor", exact)), exact, noisy)
    for reader, index in uses:
        reader.set_input(index, result)
