"""A model's signatures, inputs and outputs, and how those of two models correspond."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import text_format

from graphrewrite.errors import UsageError, suggestion
from graphrewrite.ir.core.module import meta_graph_of
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.metadata.signatures import SignatureTensor
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime.worker.messages import Array, Run, TensorKey

RankedDims: TypeAlias = tuple[int | None, ...]

_SPARSE_PARTS = ("indices", "values", "dense_shape")


@dataclass(frozen=True)
class EntryTensor:
    """A dense input or output, or one component of a composite one."""

    name: str
    address: TensorKey
    dtype: DType
    shape: RankedDims | None
    declaration: str = ""  # The declared type, which no rewrite may change.

    @property
    def type(self) -> str:
        """The dtype and shape, as in `float32[?,3]`."""
        return f"{self.dtype}{Shape(self.shape)}"

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The dtype of the arrays that stand for it."""
        dtype = self.dtype.numpy
        assert dtype is not None
        return dtype[0] if dtype.names else dtype  # A quantized type is a record of one integer.


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Something to call: a signature, or else the model's declared outputs."""

    signature: str | None
    inputs: Mapping[str, EntryTensor]
    outputs: Mapping[str, EntryTensor]
    targets: tuple[str, ...] = ()
    method: str = ""

    @property
    def name(self) -> str:
        """How messages refer to it. It is unique within a model."""
        return "the graph" if self.signature is None else f"signature {self.signature!r}"

    def label(self, output: str) -> str:
        """How results refer to one of its outputs."""
        return output if self.signature is None else f"{self.signature}/{output}"

    def request(self, inputs: Mapping[str, Array]) -> Run:
        """The worker's request for a call with these inputs."""
        return Run(
            signature=self.signature,
            feeds={port.address: inputs[k] for k, port in self.inputs.items() if k in inputs},
            fetches=tuple(port.address for port in self.outputs.values()),
            targets=self.targets,
            checks_shapes=not self.is_batch_of_requests(inputs),
        )

    @property
    def single_rows(self) -> list[str]:
        """The inputs that declare a batch of 1."""
        return [name for name, port in self.inputs.items() if port.shape and port.shape[0] == 1]

    def is_batch_of_requests(self, inputs: Mapping[str, Array]) -> bool:
        """Whether there are several rows where one is declared, as TF Serving's batches have."""
        return any(np.shape(inputs[name])[:1] > (1,) for name in self.single_rows if name in inputs)


@dataclass(frozen=True)
class Interface:
    """A model's entries at one moment; later edits do not show here."""

    tags: frozenset[str] | None  # Only a SavedModel has any that matter.
    entries: Mapping[str | None, Entry]


@dataclass
class Correspondence:
    """What two interfaces share, and how they differ."""

    pairs: list[tuple[Entry, Entry]] = field(default_factory=list)
    """Entries of A and B. Both list their ports under A's names, and the same outputs."""
    changes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # The changes that rule out a comparison.


def interface_of(model: Model) -> Interface:
    """A model's signatures, and its declared outputs if it has any."""
    entries: dict[str | None, Entry] = {
        key: Entry(
            signature=key,
            inputs=_with_defaults(_signature_ports(signature.inputs), model, key),
            outputs=_signature_ports(signature.outputs),
            method=signature.method_name,
        )
        for key, signature in model.signatures.items()
    }
    if model.outputs or model.targets:
        entries[None] = Entry(
            signature=None,
            inputs={value.name: _graph_port(value) for value in model.inputs},
            outputs={value.name: _graph_port(value) for value in model.outputs},
            targets=tuple(node.name for node in model.targets),
        )
    return Interface(frozenset(model.tags) if model.kind == "saved_model" else None, entries)


def choose_signature(wanted: str | None, offered: Collection[str | None]) -> str | None:
    """The key that is wanted; or else None for declared outputs, the only key, or the default."""
    keys = [key for key in offered if key is not None]
    if wanted is not None and wanted not in keys:
        hint = suggestion(wanted, keys) or f" It has {', '.join(map(repr, keys)) or 'none'}."
        raise UsageError(f"The model has no signature {wanted!r}.{hint}")
    if wanted is not None or None in offered:
        return wanted
    if not keys:
        raise UsageError("The model has no signature and no output; name some with --outputs.")
    if len(keys) > 1 and DEFAULT_SIGNATURE not in keys:
        raise UsageError(f"Choose one of the signatures with --signature: {', '.join(keys)}.")
    return keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE


def correspond(
    a: Interface, model: Model, *, is_partial: bool = False, follow_renames: bool = True
) -> Correspondence:
    """Finds each part of `a` in another model, under its old name or a new one.

    With `is_partial`, `a` lists only some signatures, so further ones are no change. Without
    `follow_renames`, a signature or an output is found under its old name only.
    """
    b = interface_of(model)
    result = Correspondence()
    if a.tags is not None and b.tags is not None and a.tags != b.tags:
        result.changes.append(f"The tags changed from {sorted(a.tags)} to {sorted(b.tags)}")
    added = {key: e for key, e in b.entries.items() if key is not None and key not in a.entries}
    for key, entry in a.entries.items():
        if key is None or model.kind == "graph_def":
            other = _by_tensor_names(entry, model, b.entries.get(None))
        elif key in b.entries:
            other = b.entries[key]
        elif follow_renames and (
            renamed := next((k for k, e in added.items() if _tensors(e) & _tensors(entry)), None)
        ):
            other = added.pop(renamed)
            result.changes.append(f"The {entry.name} is named {renamed!r} in B")
        else:
            result.changes.append(f"B lacks the {entry.name}")
            continue
        _pair(entry, other, result, follow_renames)
    if not is_partial and (a.tags is not None or any(key is not None for key in a.entries)):
        result.changes += [f"Only B has the {entry.name}" for entry in added.values()]
    return result


def _signature_ports(tensors: Mapping[str, SignatureTensor]) -> dict[str, EntryTensor]:
    return {port.name: port for key in tensors for port in _components(key, tensors[key])}


def _with_defaults(
    ports: dict[str, EntryTensor], model: Model, signature: str
) -> dict[str, EntryTensor]:
    """TF Serving fills these in for the inputs that a request leaves out."""
    meta = meta_graph_of(model)
    defaults = meta.signature_def[signature].defaults if meta is not None else {}
    for name in ports.keys() & defaults.keys():
        value = text_format.MessageToString(defaults[name], as_one_line=True)
        declaration = f"{ports[name].declaration} with the default {{{value}}}"
        ports[name] = replace(ports[name], declaration=declaration)
    return ports


def _components(key: str, tensor: SignatureTensor) -> Iterator[EntryTensor]:
    declaration = f"{tensor.dtype}{tensor.shape}"
    for index, value in enumerate(tensor.values):
        dtype = value.dtype or tensor.dtype
        if tensor.kind == "dense":
            shape = narrowed(value.shape.dims, tensor.shape.dims)
            yield EntryTensor(key, TensorKey(value.name, key), dtype, shape, declaration)
        else:
            is_sparse = tensor.kind == "sparse"
            part = _SPARSE_PARTS[index] if is_sparse else index
            address = TensorKey(
                value.name, key, index, f"_{'' if is_sparse else 'component_'}{part}"
            )
            promise = f"{dtype} in a {tensor.kind} {declaration}"
            yield EntryTensor(f"{key}.{part}", address, dtype, value.shape.dims, promise)


def _graph_port(value: Value) -> EntryTensor:
    dtype = value.dtype or DType.INVALID
    # Other nodes' shapes are annotations, which a rewrite is free to drop.
    shape = value.shape if value.node.op.startswith("Placeholder") else ""
    address = TensorKey(value.name, value.name)
    return EntryTensor(value.name, address, dtype, value.shape.dims, f"{dtype}{shape}")


def narrowed(shape: RankedDims | None, by: RankedDims | None) -> RankedDims | None:
    """`shape`, with what it leaves open taken from `by`."""
    if shape is None or by is None or len(shape) != len(by):
        return by if shape is None else shape
    return tuple(other if size is None else size for size, other in zip(shape, by, strict=True))


def _tensors(entry: Entry) -> set[str]:
    return {port.address.tensor for port in entry.outputs.values()}


def _by_tensor_names(entry: Entry, model: Model, own: Entry | None) -> Entry:
    """A graph file does not record its interface, so any tensor of the right name will do."""

    def find(
        ports: Mapping[str, EntryTensor], declared: Mapping[str, EntryTensor]
    ) -> dict[str, EntryTensor]:
        found = {}
        for name, port in ports.items():
            try:
                other = _graph_port(model.graph.value(port.address.tensor))
            except UsageError:
                continue
            is_alike = other.dtype == port.dtype and entry.signature is not None
            found[name] = replace(other, declaration=port.declaration) if is_alike else other
        if len(found) < len(ports):  # The missing ones may go by new names.
            taken = {port.address.tensor for port in found.values()}
            found |= {name: port for name, port in declared.items() if name not in taken}
        return found

    return Entry(
        signature=None,
        inputs=find(entry.inputs, own.inputs if own else {}),
        outputs=find(entry.outputs, own.outputs if own else {}),
        targets=tuple(name for name in entry.targets if name in model.graph),
        method=entry.method,
    )


def _pair(a: Entry, b: Entry, result: Correspondence, follow_renames: bool) -> None:
    if a.method != b.method:
        result.changes.append(f"The method of {a.name} changed from {a.method!r} to {b.method!r}")
    result.changes += [f"B lacks the node {name!r}" for name in a.targets if name not in b.targets]
    inputs = _match(a.inputs, b.inputs, "input", a, result.changes, follow_renames=True)
    outputs = _match(
        a.outputs, b.outputs, "output", a, result.changes, follow_renames=follow_renames
    )
    retyped = [name for name, port in inputs.items() if port.dtype != a.inputs[name].dtype]
    if retyped or len(inputs) < len(b.inputs):
        result.gaps.append(f"The inputs of {a.name} changed, so A and B cannot be fed alike")
        return
    for name in [name for name, port in outputs.items() if port.dtype != a.outputs[name].dtype]:
        result.gaps.append(f"The output {name!r} of {a.name} has another dtype in B")
        del outputs[name]
    if outputs or not a.outputs:
        fitting = {
            name: replace(port, shape=narrowed(port.shape, inputs.get(name, port).shape))
            for name, port in a.inputs.items()
        }
        shared = {name: a.outputs[name] for name in outputs}
        result.pairs.append(
            (replace(a, inputs=fitting, outputs=shared), replace(b, inputs=inputs, outputs=outputs))
        )


def _match(
    ours: Mapping[str, EntryTensor],
    theirs: Mapping[str, EntryTensor],
    kind: str,
    entry: Entry,
    changes: list[str],
    *,
    follow_renames: bool,
) -> dict[str, EntryTensor]:
    """B's port for each of A's: by key, else by tensor, else by position among the unmatched."""
    matched = {name: name for name in ours if name in theirs}
    spare = {port.address.tensor: name for name, port in theirs.items() if name not in ours}
    for name, port in ours.items():
        if follow_renames and name not in matched and port.address.tensor in spare:
            matched[name] = spare.pop(port.address.tensor)
    lost = [name for name in ours if name not in matched]
    new = [name for name in theirs if name not in matched.values()]
    are_alike = [ours[name].declaration for name in lost] == [
        theirs[name].declaration for name in new
    ]
    if follow_renames and are_alike:
        matched.update(zip(lost, new, strict=True))
    else:
        changes += [f"B lacks the {kind} {name!r} of {entry.name}" for name in lost]
        changes += [f"Only B has the {kind} {name!r} of {entry.name}" for name in new]
    for name, new_name in matched.items():
        before, after, what = ours[name], theirs[new_name], f"The {kind} {name!r} of {entry.name}"
        if name != new_name:
            changes.append(f"{what} is named {new_name!r} in B")
        elif before.address.tensor != after.address.tensor:
            changes.append(f"{what} moved from {before.address.tensor} to {after.address.tensor}")
        if before.declaration != after.declaration:
            changes.append(f"{what} changed from {before.declaration} to {after.declaration}")
    return {name: theirs[matched[name]] for name in ours if name in matched}
