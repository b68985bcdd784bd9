"""Finds the inputs that together form one sparse or ragged tensor."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from graphrewrite.execution.inputs.domains import Ragged, Sparse
from graphrewrite.execution.staging.interface import Entry, RankedDims
from graphrewrite.execution.staging.scope import Scope, value_of
from graphrewrite.ir.core.module import meta_graph_of
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import inputs_by_port
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import read_shape
from graphrewrite.runtime.schema import Proto

_RAGGED_CODE = re.compile("Ragged|RowPartition")


def find_composites(entry: Entry, scope: Scope) -> tuple[Sparse | Ragged, ...]:
    """A TF1 signature declares them. TF2 flattens them, so they have to be recognised."""
    values = {name: value_of(scope.model, p.address.tensor) for name, p in entry.inputs.items()}
    names = {value: name for name, value in values.items() if value}
    taken: set[str] = set()
    found = []
    certain = (*_declared(entry, scope), *_traced(scope, names))
    guessed = (*_by_use(scope, names), *_sparse_placeholders(entry), *_by_name(entry, scope, names))
    for each in (*certain, *guessed):
        parts = {each.values, *each.structure}
        if len(parts) > len(each.structure) and parts <= entry.inputs.keys() - taken:
            taken |= parts
            found.append(each)
    return tuple(found)


def _declared(entry: Entry, scope: Scope) -> Iterator[Sparse | Ragged]:
    meta = meta_graph_of(scope.model)
    if meta is None or entry.signature is None:
        return
    for key, info in sorted(meta.signature_def[entry.signature].inputs.items()):
        parts = [name for name, port in entry.inputs.items() if port.address.key == key]
        if info.HasField("coo_sparse"):
            indices, values, shape = parts
            dims = read_shape(info.tensor_shape).dims
            yield Sparse(indices, values, shape, dims or None)
        elif info.HasField("composite_tensor"):
            yield from _from_spec(info.composite_tensor.type_spec, parts)


def _traced(scope: Scope, names: Mapping[Value, str]) -> Iterator[Sparse | Ragged]:
    meta = meta_graph_of(scope.model)
    traces = meta.object_graph_def.concrete_functions if meta is not None else {}
    for function in scope.functions:
        if function.name not in traces:
            continue
        position = 0
        for spec, count in _specs(traces[function.name].canonicalized_input_signature):
            arguments = function.arguments[position : position + count]
            position += count
            if spec is not None:
                yield from _from_spec(spec, [_input(v, scope, names) for v in arguments])


def _specs(structure: Proto) -> Iterator[tuple[Proto | None, int]]:
    """The arguments in their flat order: the spec of each composite one, and its tensor count."""
    match kind := structure.WhichOneof("kind"):
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            yield None, 1
        case "type_spec_value":
            spec = structure.type_spec_value
            yield spec, spec.num_flat_components or _component_count(spec)
        case "list_value" | "tuple_value":
            for item in getattr(structure, kind).values:
                yield from _specs(item)
        case "named_tuple_value":
            for pair in structure.named_tuple_value.values:
                yield from _specs(pair.value)
        case "dict_value":
            for _, item in sorted(structure.dict_value.fields.items()):
                yield from _specs(item)


def _component_count(spec: Proto) -> int:
    """For files from before the count was stored."""
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC:
        return 1 + spec.type_state.tuple_value.values[2].int64_value
    return 3 if spec.type_spec_class == spec.SPARSE_TENSOR_SPEC else 1


def _from_spec(spec: Proto, parts: Sequence[str]) -> Iterator[Sparse | Ragged]:
    if spec.type_spec_class == spec.RAGGED_TENSOR_SPEC and parts:
        yield Ragged(parts[0], tuple(parts[1:]))
    elif spec.type_spec_class == spec.SPARSE_TENSOR_SPEC and len(parts) == 3:
        dims = read_shape(spec.type_state.tuple_value.values[0].tensor_shape_value).dims
        yield Sparse(parts[0], parts[1], parts[2], dims)


def _by_use(scope: Scope, names: Mapping[Value, str]) -> Iterator[Sparse | Ragged]:
    """Ops name the parts of a composite operand alike: `a_indices`, `a_values`, `a_shape`."""
    readers = {node: None for value in names for node, _ in scope.readers(value)}
    for node in readers:
        ports = inputs_by_port(node)
        fed = {port: [_input(v, scope, names) for v in values] for port, values in ports.items()}
        indices, values, shapes, splits = (
            [name for port in fed if port.endswith(suffixes) for name in fed[port]]
            for suffixes in (("indices",), ("values", "data"), ("shape", "shapes"), ("splits",))
        )
        if splits and values:
            yield Ragged(values[0], tuple(splits))
        if node.op.startswith(("Sparse", "Serialize")):
            for parts in zip(indices, values, shapes, strict=False):
                yield Sparse(*parts, _multiplied_shape(ports, scope))


def _sparse_placeholders(entry: Entry) -> Iterator[Sparse]:
    """A named `sparse_placeholder` is three nodes in one name scope."""
    for name in entry.inputs:
        prefix, _, last = name.rpartition("/")
        if last == "indices:0":
            shape = f"{prefix}/shape:0"
            yield Sparse(name, f"{prefix}/values:0", shape if shape in entry.inputs else None)


def _by_name(entry: Entry, scope: Scope, names: Mapping[Value, str]) -> Iterator[Sparse | Ragged]:
    """TF2 names the components of `x` as `x`, `x_1` and so on, but the elements of a list too."""
    splits = {
        name
        for value, name in names.items()
        if value.dtype in (DType.INT32, DType.INT64) and value.shape.rank == 1
        if any(_RAGGED_CODE.search(node.name) for node, _ in scope.readers(value))
    }
    for name, port in entry.inputs.items():
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        parts = list(itertools.takewhile(entry.inputs.__contains__, numbered))
        if len(parts) == 2 and port.dtype is DType.INT64 and port.shape and len(port.shape) == 2:
            values, shape = (entry.inputs[part] for part in parts)
            if values.shape == (None,) and (shape.dtype, shape.shape) == (
                port.dtype,
                port.shape[1:],
            ):
                yield Sparse(name, values.name, shape.name)
        if splits.intersection(parts):
            yield Ragged(name, tuple(parts))


def _multiplied_shape(ports: Mapping[str, list[Value]], scope: Scope) -> RankedDims | None:
    """The shape that the dense operand of a product demands of the sparse one."""
    for value in scope.aliases(ports["b"][0]) if "b" in ports else ():
        if value.shape.rank == 2 and value.shape.dims:
            return None, value.shape.dims[0]
    return None


def _input(value: Value, scope: Scope, names: Mapping[Value, str]) -> str:
    """The name of the input that a value comes from; empty if there is none."""
    return next((names[each] for each in scope.aliases(value) if each in names), "")
