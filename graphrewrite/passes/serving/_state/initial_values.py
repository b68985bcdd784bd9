"""The values that variables have once a model is loaded, which a client needs to begin with."""

from __future__ import annotations

import io
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from graphrewrite import Context, DType, Model, Node, Tensor, ancestors, ops
from graphrewrite.analysis.variable_uses import READERS
from graphrewrite.display import listed
from graphrewrite.ir.query.node_facts import needs_reference
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.saved_model.files import read_side_file, write_side_file
from graphrewrite.ir.saved_model.resources import ResourceId, resource_id, resource_uses
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.serving._endpoints import nodes_run_by

INITIAL_STATE = Path("assets.extra", "initial_state.npz")


def initial_values(model: Model, states: Sequence[tuple[str, list[Node]]]) -> list[Tensor | None]:
    """For each variable, by its name and handles: what the init op assigns, else its checkpoint."""
    stored = model.variables
    ids = {resource_id(node) for node in model.graph.find(*ops.VARIABLES)}
    namesakes = Counter(each.name for each in ids)  # Containers keep them apart.
    writes: dict[ResourceId, list[Node]] = {}
    for use in resource_uses(ancestors(model.initializers)):
        is_handle = use.resource.op == "VarHandleOp" or needs_reference(use.node, 0)
        if is_handle and use.node.op not in READERS:
            writes.setdefault(resource_id(use.resource), []).append(use.node)

    def value_of(name: str, variable: Node) -> Tensor | None:
        if (own := writes.get(resource_id(variable))) is not None:
            return _assigned(own, variable)
        if name in stored and namesakes[name] <= 1:
            return Tensor(stored[name].numpy(), stored[name].dtype)
        if model.kind != "graph_def":
            return None
        run = {node for endpoint in endpoints_of(model) for node in nodes_run_by(endpoint)}
        others = (node for node in variable.consumers if node not in run)
        return _assigned([node for node in others if node.op in ops.ASSIGNMENTS], variable)

    return [value_of(name, handles[0]) for name, handles in states]


def _assigned(writes: Sequence[Node], variable: Node) -> Tensor | None:
    if len(writes) != 1 or writes[0].op not in ops.ASSIGNMENTS:
        return None
    value, shape, dtype = writes[0].inputs[1], variable.attrs["shape"], variable.attrs["dtype"]
    if value.constant is None and shape.size is not None and value.is_filled_with(0):
        return Tensor(np.zeros(shape.dims, dtype.numpy))
    return value.constant


def store_initial_state(initial: Mapping[str, Tensor | None], ctx: Context) -> None:
    """Writes the values beside a SavedModel, and tells the user where to find them."""
    arrays = {key: tensor for key, tensor in initial.items() if tensor is not None}
    said = [f"Clients now hold the state {_listed([*initial])}, and send back each `new_` output."]
    are_zeros = all(t.dtype is not DType.STRING and not t.numpy().any() for t in arrays.values())
    if are_zeros and len(arrays) == len(initial):
        said.append("It starts as zeros.")
    if arrays and ctx.model.kind == "saved_model":
        _write(ctx.model, {key: _plain(tensor) for key, tensor in arrays.items()})
        said.append(f"The initial values are in {INITIAL_STATE.as_posix()}.")
    elif not are_zeros:
        place = "variables' initializers" if ctx.model.kind == "graph_def" else "checkpoint"
        said.append(f"The initial values are in the {place}.")
    if unknown := [key for key in initial if key not in arrays]:
        said.append(
            f"No constant or checkpoint entry gives the initial value of {_listed(unknown)}; fetch "
            "it from the original once that is initialized."
        )
    ctx.warn(" ".join(said))


def _plain(tensor: Tensor) -> Array:
    """In a type that `numpy.load` reads without pickle."""
    array = tensor.numpy()
    if tensor.dtype is DType.STRING:
        return array.astype(bytes)
    return array.astype(np.float32) if tensor.dtype is DType.BFLOAT16 else array


def _write(model: Model, arrays: Mapping[str, Array]) -> None:
    """Keeps the values of variables that were exposed earlier."""
    members: dict[str, bytes] = {}
    if (old := read_side_file(model, INITIAL_STATE)) and zipfile.is_zipfile(io.BytesIO(old)):
        with zipfile.ZipFile(io.BytesIO(old)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    for key, array in arrays.items():
        np.save(member := io.BytesIO(), array)
        members[f"{key}.npy"] = member.getvalue()
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    write_side_file(model, INITIAL_STATE, contents.getvalue())


def _listed(keys: Sequence[str]) -> str:
    return listed([f"'{key}'" for key in keys], 8)
