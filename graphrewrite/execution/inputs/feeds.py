"""Matches the values that the user supplies with a model's signatures and their tensors."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphrewrite.errors import UsageError, suggestion
from graphrewrite.execution.inputs.feed_files import UNNAMED, Request, read_file
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Feeds
from graphrewrite.execution.staging.interface import Entry, EntryTensor
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.runtime import schema
from graphrewrite.runtime.worker.messages import Array

_EXAMPLES_PER_CALL = 64


class Role(NamedTuple):
    """What the values are for, in the words of error messages."""

    values: str
    value: str
    tensor: str


FEEDS = Role("feeds", "feed", "input")
ANSWERS = Role("expected answers", "expected answer", "output")


def read_feeds(feeds: Feeds | None, role: Role = FEEDS) -> list[Request]:
    """The requests in a file, a dict or a list of dicts."""
    if feeds is None:
        return []
    if isinstance(feeds, str | os.PathLike):
        try:
            return read_file(Path(feeds))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise UsageError(f"Cannot read the {role.values} {feeds}: {reason}.") from error
    calls = [feeds] if isinstance(feeds, Mapping) else feeds
    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise UsageError(
            f"{role.values} must be a path, a dict from {role.tensor} names to arrays, "
            "or a list of those."
        )
    return [request for call in calls for request in _from_mapping(call)]


def assign(requests: Sequence[Request], entries: Sequence[Entry]) -> dict[str, list[Inputs]]:
    """The calls of each entry, by its name. A request without a signature goes to all it fits."""
    calls: dict[str, list[Inputs]] = {entry.name: [] for entry in entries}
    for request in requests:
        for entry, inputs in calls_of(request, entries, examples_per_call=_EXAMPLES_PER_CALL):
            calls[entry.name].append(inputs)
    return calls


def calls_of(
    request: Request,
    entries: Sequence[Entry],
    role: Role = FEEDS,
    *,
    examples_per_call: int | None = None,
) -> Iterator[tuple[Entry, Inputs]]:
    """Each entry that a request fits, with the values as its inputs take them."""
    if request.examples:
        yield from _calls_with_examples(request.examples, entries, role, examples_per_call)
        return
    for part in _by_signature(request, entries):
        addressed = _addressed(part, entries, role)
        unused, misfits = set(part.values), []
        for entry in addressed:
            ports = {name: port for name in part.values if (port := _find(entry, name))}
            try:
                inputs = {p.name: _convert(part.values[name], p, role) for name, p in ports.items()}
            except UsageError as misfit:
                misfits.append(misfit)
                continue
            if inputs or not part.values:
                yield entry, inputs
                unused -= ports.keys()
        if unused:
            raise misfits[0] if misfits else _unknown_name(min(unused), addressed, role)


def _from_mapping(call: Mapping[str, Any]) -> Iterator[Request]:
    direct = {name: value for name, value in call.items() if not isinstance(value, Mapping)}
    if direct:
        yield Request(dict(_components(direct)))
    for signature in call:
        if signature not in direct:
            yield Request(dict(_components(call[signature])), signature)


def _components(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not isinstance(name, str):
            raise UsageError(f"The keys of feeds are names of inputs, but one is {name!r}.")
        if hasattr(value, "dense_shape"):
            for part in ("indices", "values", "dense_shape"):
                yield f"{name}.{part}", getattr(value, part)
        elif hasattr(value, "nested_row_splits"):
            parts = (value.flat_values, *value.nested_row_splits)
            yield from ((f"{name}.{index}", part) for index, part in enumerate(parts))
        else:
            yield name, value


def _calls_with_examples(
    records: Sequence[bytes], entries: Sequence[Entry], role: Role, batch: int | None
) -> list[tuple[Entry, Inputs]]:
    features = [schema.Example.FromString(record).features.feature for record in records]
    calls, misfits = [], []
    for entry in entries:
        columns = {
            name: [_feature_values(each[name]) if name in each else [] for each in features]
            for name in entry.inputs
            if any(name in each for each in features)
        }
        strings = [name for name, port in entry.inputs.items() if port.dtype is DType.STRING]
        if not columns and len(strings) == 1 and role is FEEDS:
            columns = {strings[0]: [[record] for record in records]}
        try:
            calls += [(entry, inputs) for inputs in _batches(columns, entry, role, batch)]
        except UsageError as misfit:
            misfits.append(misfit)
    if calls:
        return calls
    raise (
        misfits[0]
        if misfits
        else UsageError(
            f"The features of the tf.Examples in the {role.values} name no {role.tensor}"
            + ", and no signature has one string input to take them whole" * (role is FEEDS)
            + f". {_known_names(entries, role)}"
        )
    )


def _feature_values(feature: schema.Proto) -> list[Any]:
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def _batches(
    columns: Mapping[str, Sequence[list[Any]]], entry: Entry, role: Role, batch: int | None
) -> Iterator[Inputs]:
    """A column holds the flat values of each example. A fixed batch size overrides `batch`."""
    ports = [entry.inputs[name] for name in columns]
    count = max(map(len, columns.values()), default=0)
    fixed = [port.shape[0] if port.shape else 1 for port in ports if port.shape is not None]
    size = next(filter(None, fixed), None) or min(batch or count, count) or 1
    # Where the size is fixed, the last few examples may not fill a batch.
    for start in range(0, max(count - size + 1, 1) if any(fixed) else count, size):
        yield {
            port.name: _convert(_stack(columns[port.name][start : start + size], port), port, role)
            for port in ports
        }


def _stack(rows: Sequence[list[Any]], port: EntryTensor) -> Any:
    """The rows in the port's shape if they fit it. Otherwise `_convert` says what is wrong."""
    if len({len(row) for row in rows}) > 1:
        return rows
    array = np.array(rows, object if port.dtype is DType.STRING else None)
    if port.shape is None:
        return array[:, 0] if array.shape[1] == 1 else array
    shape = (len(rows), *port.shape[1:]) if port.shape else ()
    known = math.prod(size for size in shape if size is not None)
    if array.size == known or (shape.count(None) == 1 and known and array.size % known == 0):
        return array.reshape([array.size // known if size is None else size for size in shape])
    return array


def _by_signature(request: Request, entries: Sequence[Entry]) -> Iterator[Request]:
    """Splits off the values named `signature/input`, which is how a flat file addresses one."""
    rest = dict(request.values)
    for entry in entries if request.signature is None else ():
        prefix = f"{entry.signature}/"
        names = [name for name in rest if name.startswith(prefix) and not _find(entry, name)]
        if names:
            yield Request({name[len(prefix) :]: rest.pop(name) for name in names}, entry.signature)
    if rest or not request.values:
        yield replace(request, values=rest)


def _addressed(request: Request, entries: Sequence[Entry], role: Role) -> Sequence[Entry]:
    signatures = {entry.signature: entry for entry in entries if entry.signature is not None}
    if request.signature in signatures:
        return [signatures[request.signature]]
    if request.signature is not None and (signatures or request.signature != DEFAULT_SIGNATURE):
        hint = suggestion(request.signature, signatures)
        raise UsageError(
            f"The {role.values} name an unknown signature, {request.signature!r}.{hint}"
        )
    if request.prefers_default and DEFAULT_SIGNATURE in signatures:
        return [signatures[DEFAULT_SIGNATURE]]
    return entries


def _find(entry: Entry, name: str) -> EntryTensor | None:
    ports = list(entry.inputs.values())
    if name == UNNAMED:
        return ports[0] if len(ports) == 1 else None
    by_tensor = (port for port in ports if port.address.tensor in (name, f"{name}:0"))
    return entry.inputs.get(name) or next(by_tensor, None)


def _unknown_name(name: str, entries: Sequence[Entry], role: Role) -> UsageError:
    listed = _known_names(entries, role)
    if name == UNNAMED:
        return UsageError(
            f"The {role.values} do not say which {role.tensor} they are for. {listed}"
        )
    hint = suggestion(name, {name for entry in entries for name in entry.inputs})
    return UsageError(f"The {role.values} name an unknown {role.tensor}, {name!r}.{hint} {listed}")


def _known_names(entries: Sequence[Entry], role: Role) -> str:
    known = sorted({name for entry in entries for name in entry.inputs})
    if not known:
        return f"The model has no {role.tensor}s."
    return f"The {role.tensor}s are {', '.join(known[:12])}."


def _convert(value: Any, port: EntryTensor, role: Role) -> Array:
    try:
        array = _cast(value.numpy() if hasattr(value, "numpy") else value, port.numpy_dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(
            f"The {role.value} for {port.name!r} is not a rectangular array of {port.dtype} values."
        ) from error
    if port.shape is not None and (
        array.ndim != len(port.shape)
        or any(size not in (None, own) for size, own in zip(port.shape, array.shape, strict=True))
    ):
        raise UsageError(
            f"The {role.value} for {port.name!r} has the shape {list(array.shape)}, "
            f"but the {role.tensor} is {port.type}."
        )
    return array


def _cast(value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        items = np.array(value, dtype=object)
        strings = [item.encode() if isinstance(item, str) else item for item in items.flat]
        if not all(isinstance(string, bytes) for string in strings):
            raise TypeError
        return np.array([bytes(string) for string in strings], dtype=object).reshape(items.shape)
    source = np.asarray(value)
    if source.dtype.kind in "OSU" or (source.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError
    with np.errstate(all="ignore"):
        array = source.astype(dtype)
    if dtype.kind in "iub" and not np.array_equal(array, source):
        raise ValueError
    return array
