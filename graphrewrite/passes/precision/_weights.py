"""What these passes need to see weights as constants, and to read ones of any size."""

from __future__ import annotations

from collections.abc import Iterator, Set

import numpy as np

from graphrewrite import Context, DType, Model, Node, Tensor, ancestors, ops
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.types.tensors import Array, row_blocks, stored_bytes
from graphrewrite.transforms.freezing import freeze_variables

_BLOCK_BYTES = 2**24
_SMALL_BYTES = 2**16
_MAX_RANK = 32


def frozen_copy(model: Model) -> Model:
    """A copy on which to look for work, so that a model without any is left as it is."""
    copy = model.copy()
    freeze_variables(copy, Context(copy))
    return copy


def count_variables(model: Model) -> int:
    return sum(1 for graph in model.graphs for _ in graph.find(*ops.VARIABLES))


def served_nodes(model: Model) -> Set[Node]:
    """The nodes of all graphs that requests run, as opposed to those that only loading runs."""
    outputs = (value.node for e in endpoints_of(model) for value in e.top.output_values)
    top = ancestors(outputs)
    called = [f for f in model.functions.values() if any(caller in top for caller in f.callers)]
    functions = [*called, *model.functions.reachable(called)] if called else []
    return dict.fromkeys([*top, *(node for f in functions for node in f.nodes)]).keys()


def is_worth_decoding(tensor: Tensor) -> bool:
    """Not if the model stores one element for many, or if NumPy cannot have that many axes."""
    is_splat = tensor.nbytes > max(stored_bytes(tensor), _SMALL_BYTES)
    return not is_splat and len(tensor.shape) <= _MAX_RANK


def normal_range(dtype: DType) -> tuple[float, float]:
    """The smallest and the largest magnitude that a float type holds with all its digits."""
    import ml_dtypes  # Slow to import, and listing the passes imports this module.

    limits = ml_dtypes.finfo(dtype.numpy)
    return float(limits.tiny), float(limits.max)


def blocks(tensor: Tensor) -> Iterator[Array]:
    """A float tensor in blocks of rows, as float32 or wider."""
    if not tensor.shape or not tensor.size:
        parts = iter([tensor.numpy()])
    else:
        parts = row_blocks(tensor, max(1, _BLOCK_BYTES * tensor.shape[0] // tensor.nbytes))
    return (part.astype(np.float32) if part.itemsize < 4 else part for part in parts)
