"""How two models differ."""

from __future__ import annotations

import dataclasses
import filecmp
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graphrewrite.display import counted, format_bytes
from graphrewrite.errors import ModelError
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import checkpoint_of, source_of
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.printer import format_node
from graphrewrite.ir.serde.canonical_model import (
    ARGUMENTS,
    FUNCTION,
    CanonicalModel,
    Mention,
    Trait,
)
from graphrewrite.ir.serde.canonical_values import tensor_form
from graphrewrite.ir.storage.side_files import MESSAGE_FILES
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime.checkpoint import bundle
from graphrewrite.views.matching import Side, pair_up
from graphrewrite.views.weight_names import weight_names

_UNSET = "(none)"
_PROVENANCE = ("fingerprint.pb", "debug", *MESSAGE_FILES)


@dataclass(frozen=True, kw_only=True)
class Change:
    """`before` is None for what was added, and `after` for what was removed."""

    node: str = ""
    what: str = ""  # Empty when a whole node came or went.
    before: str | None
    after: str | None

    @property
    def kind(self) -> Literal["added", "removed", "changed"]:
        return "added" if self.before is None else "removed" if self.after is None else "changed"


@dataclass(frozen=True, kw_only=True)
class GraphChanges:
    """The changes in a graph that both models have. The top graph's names are empty."""

    function_before: str
    function_after: str
    changes: list[Change]


@dataclass(frozen=True, kw_only=True)
class Difference:
    interface: list[Change]
    functions: list[Change]
    graphs: list[GraphChanges]
    metadata: list[Change]
    files: list[Change]
    weights: list[Change]
    notes: list[str]

    @property
    def is_same(self) -> bool:
        return not any(found for name, found in vars(self).items() if name != "notes")

    def to_dict(self) -> dict[str, Any]:
        return {"same": self.is_same, **dataclasses.asdict(self)}


def compare(before: Model, after: Model) -> Difference:
    a, b = Side(CanonicalModel(before)), Side(CanonicalModel(after))
    pair_up(a, b)
    pairs: list[tuple[Graph, Graph]] = [(before.graph, after.graph)]
    for name in sorted(before.functions):
        if partner := a.partners.get(Mention(FUNCTION, name)):
            pairs.append((before.functions[name], after.functions[partner.name]))
    graphs = [
        GraphChanges(function_before=one.name, function_after=other.name, changes=changes)
        for one, other in pairs
        if (changes := list(_graph_changes(a, b, one, other)))
    ]
    functions = [
        *(Change(what=n, before=_size(before, n), after=None) for n in sorted(a.unpaired())),
        *(Change(what=n, before=None, after=_size(after, n)) for n in sorted(b.unpaired())),
    ]
    metadata = list(_changes(a, a.traits.of_metadata(), b.traits.of_metadata()))
    if not any(change.what == "object graph" for change in metadata):
        metadata += _changes(a, a.objects, b.objects)
    others = sorted({*a.traits.other_meta_graphs(), *b.traits.other_meta_graphs()})
    return Difference(
        interface=list(_changes(a, a.traits.of_interface(), b.traits.of_interface())),
        functions=functions,
        graphs=graphs,
        metadata=metadata,
        files=list(_file_changes(before, after)),
        weights=list(_weight_changes(before, after)),
        notes=[f"The MetaGraph with the tags '{tags}' was not compared." for tags in others],
    )


def _size(model: Model, function: str) -> str:
    return counted(model.functions[function].node_count, "node")


def _changes(
    a: Side, ours: Mapping[str, Trait], theirs: Mapping[str, Trait], node: str = ""
) -> Iterator[Change]:
    for what in {**ours, **theirs}:
        one, other = ours.get(what), theirs.get(what)
        if not (
            one and other and one.form == other.form and _agree(a, one.mentions, other.mentions)
        ):
            before, after = (None if trait is None else str(trait) for trait in (one, other))
            yield Change(node=node, what=what, before=before, after=after)


def _agree(a: Side, ours: tuple[Mention, ...], theirs: tuple[Mention, ...]) -> bool:
    return tuple(map(a.partners.get, ours)) == theirs


def _graph_changes(a: Side, b: Side, one: Graph, other: Graph) -> Iterator[Change]:
    ours, theirs = a.outlines[one.name], b.outlines[other.name]
    if ours.digest == theirs.digest and all(
        _agree(a, mentions, theirs.sites[site]) for site, mentions in ours.sites.items()
    ):
        return
    by_name = False
    if isinstance(one, Function) and isinstance(other, Function):
        # One more argument in front should not make every use of the others a change.
        forms = [s.traits.of_function(f)[ARGUMENTS].form for s, f in ((a, one), (b, other))]
        by_name = forms[0] != forms[1]
        was = a.traits.of_function(one, arguments_by_name=by_name)
        now = b.traits.of_function(other, arguments_by_name=by_name)
        for change in _changes(a, was, now):
            # The list of arguments already shows which of them came and went.
            if change.kind == "changed" or not change.what.startswith("argument "):
                yield _as_edit(change)
    old, new = a.nodes_by_name(one), b.nodes_by_name(other)
    for name, node in old.items():
        if name not in new:
            yield Change(node=name, before=format_node(node), after=None)
    for name, node in new.items():
        if name not in old:
            yield Change(node=name, before=None, after=format_node(node))
            continue
        was = a.traits.of_node(old[name], arguments_by_name=by_name)
        now = b.traits.of_node(node, arguments_by_name=by_name)
        if was["op"].form != now["op"].form:  # Its attributes are then another op's.
            before, after = (format_node(n).partition(" = ")[2] for n in (old[name], node))
            yield Change(node=name, what="op", before=before, after=after)
        else:
            yield from map(_as_edit, _changes(a, was, now, name))


def _as_edit(change: Change) -> Change:
    """Inside a graph, only whole nodes are said to come and go."""
    return dataclasses.replace(change, before=change.before or _UNSET, after=change.after or _UNSET)


def _file_changes(before: Model, after: Model) -> Iterator[Change]:
    old, new = _side_files(before), _side_files(after)
    for name in {**old, **new}:
        one, other = old.get(name), new.get(name)
        if not (one and other and _same_bytes(one, other)):
            sizes = [format_bytes(file.stat().st_size) if file else None for file in (one, other)]
            yield Change(what=name, before=sizes[0], after=sizes[1])


def _side_files(model: Model) -> dict[str, Path]:
    source = source_of(model)
    weights = set(bundle.files(source.checkpoint)) if source.checkpoint else set()
    names = (name for name in source.side_files if name.parts[0] not in _PROVENANCE)
    files = {name.as_posix(): source.folder / name for name in names if source.folder}
    return {name: file for name, file in files.items() if file.is_file() and file not in weights}


def _same_bytes(one: Path, other: Path) -> bool:
    filecmp.clear_cache()  # It would trust sizes and times.
    try:
        return os.path.samefile(one, other) or filecmp.cmp(one, other, shallow=False)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _weight_changes(one: Model, other: Model) -> Iterator[Change]:
    old, new = checkpoint_of(one), checkpoint_of(other)
    if old.prefix and new.prefix and not (old.is_changed or new.is_changed):
        ours, theirs = bundle.files(old.prefix), bundle.files(new.prefix)
        if len(ours) == len(theirs) and all(map(_same_bytes, ours, theirs)):
            return
    names = weight_names(one), weight_names(other)
    reported: dict[str, list[object]] = {}
    for key in dict.fromkeys([*old.keys(), *new.keys()]):
        before, after = (_describe_weight(c, key) if key in c else None for c in (old, new))
        forms = [_weight_form(c, key) if key in c else None for c in (old, new)]
        name = " -> ".join(dict.fromkeys(each[key] for each in names if key in each)) or key
        # Keras stores some weights twice, and two weights may have one name.
        if (before != after or forms[0] != forms[1]) and reported.get(name) != forms:
            what = f"{name} ({key})" if name in reported else name
            reported.setdefault(name, forms)
            yield Change(what=what, before=before, after=after)


def _describe_weight(checkpoint: Checkpoint, key: str) -> str:
    return f"{checkpoint[key].dtype}{Shape(checkpoint[key].shape)}"


def _weight_form(checkpoint: Checkpoint, key: str) -> object:
    if checkpoint[key].dtype in (DType.VARIANT, DType.RESOURCE) and checkpoint.reader:
        return checkpoint.reader.entries[key]  # No array holds these, but they have a checksum.
    return tensor_form(checkpoint[key])
