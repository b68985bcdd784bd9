"""`observe`: the values of inner tensors, call by call."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphrewrite.analysis.addresses import MAX_VISITS, Address, Addresses, Hop
from graphrewrite.errors import ModelError, UsageError
from graphrewrite.execution.inputs.feeds import assign, read_feeds
from graphrewrite.execution.inputs.recipes import Inputs
from graphrewrite.execution.observing.observer import Observer, why_unobservable
from graphrewrite.execution.options import DEFAULT_TIMEOUT, Feeds, Options
from graphrewrite.execution.staging import safety
from graphrewrite.execution.staging.copies import on_disk
from graphrewrite.execution.staging.interface import Entry, choose_signature, interface_of
from graphrewrite.execution.staging.scope import Scope, optional_inputs, without_saver
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.model import Model, require_model
from graphrewrite.ir.storage.remote import TemporaryFolder
from graphrewrite.runtime.worker.messages import Array, Crashed, Rejected, Stopped
from graphrewrite.runtime.worker.process import Worker


def observe(
    model: Model,
    values: Iterable[Value],
    feeds: Feeds | Iterable[Mapping[str, Any]],
    *,
    signature: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unsafe: bool = False,
    op_libraries: Sequence[str | os.PathLike[str]] = (),
) -> Iterator[Mapping[Value, list[Array]]]:
    """Runs a model on `feeds`, and yields for each call the arrays that `values` took.

    A value may be in the top graph or in any function, branch or loop. It has an array for each
    time that it was computed: one for each step of a loop, and none if the call did not need it.

    `feeds` is as for `verify`, but gives every input. It may be a generator of dicts, which is
    read one call at a time. `signature` is by default the only one, or else `serving_default`. The
    other options are those of `verify`. The model stays as it is, and later edits are not seen.
    """
    require_model(model)
    options = Options(timeout=timeout, allow_unsafe=allow_unsafe, op_libraries=op_libraries)
    entry = choose_entry(model, signature)
    addresses = _addresses_of(values, model, entry)
    scratch = TemporaryFolder()
    stage = Stage("The model", on_disk(model, scratch.path / "model"), [entry])
    safety.prepare_safely(stage, options)
    if count := len(stage.made_up_variables):
        raise ModelError(f"No checkpoint holds {count} of the model's variables.")
    everywhere = [address for places in addresses.values() for address in places]
    observer = Observer(stage, entry, everywhere, scratch.path / "observed")
    required = entry.inputs.keys() - optional_inputs(model, entry)

    # The caller may run other models between two calls, so this has a worker to itself.
    def observations(scratch: TemporaryFolder) -> Iterator[Mapping[Value, list[Array]]]:
        with contextlib.closing(Worker()) as worker:
            worker.configure(op_libraries, timeout=timeout)
            try:
                for number, inputs in enumerate(_calls(feeds, entry, required)):
                    if not number:
                        observer.load(worker)
                    seen = observer.run(worker, inputs)
                    yield {v: [x for a in addresses[v] for x in seen[a]] for v in addresses}
            except (Rejected, Crashed, Stopped) as error:
                raise ModelError(f"The model cannot run {entry.name}: {error}") from error

    return observations(scratch)  # The folder lasts as long as the iterator.


def choose_entry(model: Model, signature: str | None) -> Entry:
    """A signature by its key. By default the declared outputs, the only one, or the default one."""
    entries = interface_of(model).entries
    return without_saver(model, entries[choose_signature(signature, entries)])


def _addresses_of(
    values: Iterable[Value], model: Model, entry: Entry
) -> dict[Value, list[Address]]:
    """The call paths by which an entry reaches each value."""
    found: dict[Value, list[Address]] = {}
    for value in [values] if isinstance(values, Value | str) else values:
        if not isinstance(value, Value):
            raise UsageError(f"Expected a Value, such as `graph.value(name)`, not {value!r}.")
        if value.node.graph.model is not model or value.node.is_removed:
            raise UsageError(f"{value.name} is not a value of this model.")
        found[value] = []
    paths: dict[Graph, dict[tuple[Hop, ...], None]] = defaultdict(dict)
    for address in Addresses(model):
        paths[address.value.node.graph][address.path] = None
    scope = Scope.of(model, [entry])
    for value in found:
        addresses = [Address(path, value) for path in paths[value.node.graph]]
        run = [each for each in addresses if each.top_node in scope.nodes or value in scope.fed]
        reason = next(filter(None, map(why_unobservable, run)), None)
        if len(addresses) >= MAX_VISITS:
            reason = f"{MAX_VISITS} or more call paths lead to it. Run inline_functions first"
        if reason:
            raise UsageError(f"{value.name} cannot be observed: {reason}.")
        found[value] = run
    return found


def _calls(
    feeds: Feeds | Iterable[Mapping[str, Any]], entry: Entry, required: set[str]
) -> Iterator[Inputs]:
    if isinstance(feeds, str | os.PathLike | Mapping):
        parts: Iterable[Feeds] = [feeds]
    elif isinstance(feeds, Iterable):
        parts = ([call] for call in feeds)
    else:
        raise UsageError("feeds must be a path, a dict from input names to arrays, or several.")
    for part in parts:
        for inputs in assign(read_feeds(part), [entry])[entry.name]:
            if missing := sorted(required - inputs.keys()):
                raise UsageError(f"The feeds lack the input {missing[0]!r} of {entry.name}.")
            yield inputs
