"""Reads the inputs that the user supplies, and finds the signatures that they are meant for."""

import base64
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphrewrite.errors import UsageError, suggestion
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.options import Feeds
from graphrewrite.execution.staging.interface import Entry, EntryTensor
from graphrewrite.runtime.worker.messages import Array

_SOLE_INPUT = ""
_DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Request:
    """The values for one call, by whatever names the user gave them."""

    values: Mapping[str, Any]
    signature: str | None = None
    prefers_default: bool = False


def read_feeds(feeds: Feeds | None) -> list[Request]:
    if feeds is None:
        return []
    if isinstance(feeds, str | os.PathLike):
        return _read_file(Path(feeds))
    calls = [feeds] if isinstance(feeds, Mapping) else feeds
    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise UsageError(
            "feeds must be a path, a dict from input names to arrays, or a list of those."
        )
    return [request for call in calls for request in _from_mapping(call)]


def assign(requests: Sequence[Request], entries: Sequence[Entry]) -> dict[str, list[Inputs]]:
    """The calls of each entry. A request without a signature goes to all that it fits."""
    calls: dict[str, list[Inputs]] = {entry.name: [] for entry in entries}
    for request in (part for whole in requests for part in _by_signature(whole, entries)):
        addressed = _addressed(request, entries)
        unused, misfits = set(request.values), []
        for entry in addressed:
            ports = {name: port for name in request.values if (port := _find(entry, name))}
            try:
                inputs = {p.name: _convert(request.values[name], p) for name, p in ports.items()}
            except UsageError as misfit:
                misfits.append(misfit)
                continue
            if inputs or not request.values:
                calls[entry.name].append(inputs)
                unused -= ports.keys()
        if unused:
            raise misfits[0] if misfits else _unknown_input(min(unused), addressed)
    return calls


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


def _read_file(path: Path) -> list[Request]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the feeds {path}: {error.strerror}.") from error
    try:
        if data.startswith(b"\x93NUMPY"):
            return [Request({_SOLE_INPUT: np.load(io.BytesIO(data))})]
        if data.startswith(b"PK"):
            with np.load(io.BytesIO(data)) as archive:
                if not archive.files:
                    raise ValueError("it holds no arrays")
                return [Request(dict(archive))]
        return _read_json(data)
    except (ValueError, EOFError, OSError, RecursionError, zipfile.BadZipFile) as error:
        reason = str(error)
        if "allow_pickle" in reason:
            reason = "it holds pickled objects; save strings with dtype 'S' or 'U', or use JSON"
        raise UsageError(f"Cannot read the feeds {path}: {reason}.") from error


def _read_json(data: bytes) -> list[Request]:
    try:
        # Given bytes, the parser recognises UTF-16, UTF-32 and byte order marks.
        document = json.loads(data, object_hook=_decode_b64)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is neither an .npz file nor JSON ({error})") from error
    bodies = document if isinstance(document, list) and document else [document]
    return [_predict_request(body) for body in bodies]


def _decode_b64(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"b64"} or not isinstance(fields["b64"], str):
        return fields
    text = "".join(fields["b64"].split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"{text[:20]!r} is not base64") from error


def _predict_request(body: Any) -> Request:
    if not isinstance(body, dict) or ("instances" in body) == ("inputs" in body):
        raise ValueError('a predict request is an object with either "instances" or "inputs"')
    values = body["inputs"] if "inputs" in body else _columns(body["instances"])
    return Request(
        values if isinstance(values, dict) else {_SOLE_INPUT: values},
        str(body.get("signature_name") or "") or None,
        prefers_default=True,
    )


def _columns(rows: Any) -> Any:
    if not isinstance(rows, list) or not rows:
        raise ValueError('"instances" must be a list of at least one instance')
    if not any(isinstance(row, dict) for row in rows):
        return rows
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        raise ValueError("all instances must name the same inputs")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _by_signature(request: Request, entries: Sequence[Entry]) -> Iterator[Request]:
    """Splits off the values named `signature/input`, which is how a flat file addresses one."""
    rest = dict(request.values)
    for entry in entries if request.signature is None else ():
        prefix = f"{entry.signature}/"
        names = [name for name in rest if name.startswith(prefix) and not _find(entry, name)]
        if names:
            yield Request({name[len(prefix) :]: rest.pop(name) for name in names}, entry.signature)
    if rest or not request.values:
        yield Request(rest, request.signature, request.prefers_default)


def _addressed(request: Request, entries: Sequence[Entry]) -> Sequence[Entry]:
    signatures = {entry.signature: entry for entry in entries if entry.signature is not None}
    if request.signature in signatures:
        return [signatures[request.signature]]
    if request.signature is not None and (signatures or request.signature != _DEFAULT_SIGNATURE):
        hint = suggestion(request.signature, signatures)
        raise UsageError(f"The feeds name an unknown signature, {request.signature!r}.{hint}")
    if request.prefers_default and _DEFAULT_SIGNATURE in signatures:
        return [signatures[_DEFAULT_SIGNATURE]]
    return entries


def _find(entry: Entry, name: str) -> EntryTensor | None:
    ports = list(entry.inputs.values())
    if name == _SOLE_INPUT:
        return ports[0] if len(ports) == 1 else None
    by_tensor = (port for port in ports if port.address.tensor in (name, f"{name}:0"))
    return entry.inputs.get(name) or next(by_tensor, None)


def _unknown_input(name: str, entries: Sequence[Entry]) -> UsageError:
    known = sorted({name for entry in entries for name in entry.inputs})
    listed = f"The inputs are {', '.join(known[:12])}." if known else "The model has no inputs."
    if name == _SOLE_INPUT:
        return UsageError(f"The feeds do not say which input they are for. {listed}")
    return UsageError(
        f"The feeds name an unknown input, {name!r}.{suggestion(name, known)} {listed}"
    )


def _convert(value: Any, port: EntryTensor) -> Array:
    try:
        array = _cast(value.numpy() if hasattr(value, "numpy") else value, port.numpy_dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(
            f"The feed for {port.name!r} is not a rectangular array of {port.dtype} values."
        ) from error
    if port.shape is not None and (
        array.ndim != len(port.shape)
        or any(size not in (None, own) for size, own in zip(port.shape, array.shape, strict=True))
    ):
        raise UsageError(
            f"The feed for {port.name!r} has the shape {list(array.shape)}, "
            f"but the input is {port.type}."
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
