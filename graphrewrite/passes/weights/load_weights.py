from __future__ import annotations

import fnmatch
import hashlib
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from graphrewrite import (
    Context,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Shape,
    Tensor,
    UsageError,
    ancestors,
    ops,
)
from graphrewrite.ir.core.module import checkpoint_of, meta_graph_of
from graphrewrite.ir.metadata.name_table import assets
from graphrewrite.ir.query.equivalence import elements_digest
from graphrewrite.ir.saved_model.endpoints import endpoints_of
from graphrewrite.ir.saved_model.files import read_side_file
from graphrewrite.ir.saved_model.resources import resource_id, resource_uses
from graphrewrite.ir.saved_model.restore_spec import TABLE_PARTS, RestoreSpec
from graphrewrite.ir.saved_model.savers import only_restores
from graphrewrite.ir.storage.weights import Checkpoint
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.weights._weight_source import WeightSource, entries_of, open_source
from graphrewrite.transforms.weight_storage import stored_weights

_TRAINING_STATE = re.compile(
    r"\.OPTIMIZER_SLOT/|(^|/)(optimizer|keras_api|_?metrics|save_counter|step|global_step)(/|$)"
    r"|(^|/)beta[12]_power(_\d+)?$"
    r"|(^|/)(Ada(delta|grad|m|max)|Ftrl|Momentum|Nadam|RMS[Pp]rop|SGD)(_\d+)?(/|$)"
    r"|/ExponentialMovingAverage(_\d+)?$"
)
"""The keys of what only training needs."""
_REWRITE_AGAIN = "Rewrite the newer export instead, or run load_weights first, on the original."
_LINES_SHOWN = 20


@dataclass
class _Matching:
    values: dict[str, RestoreSpec] = field(default_factory=dict)  # The source's, by variable.
    faults: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LoadWeights(ModelPass):
    """Gives the variables the values of a newer checkpoint or export.

    Variables are matched by name, shape and type. One that either side lacks is an error that lists
    them all, unless only training needs it, as with an optimizer's state.

    A model whose weights are frozen, as after `serve`, is refused. So is one that would go on
    using an old value: a vocabulary that differs from the source's, or a variable that the export
    also holds as a constant, like the mean of Keras's `Normalization`.

    Options:
        source: A SavedModel or MetaGraph; a checkpoint's prefix; or the folder of a training run,
            whose latest checkpoint is taken.
        by: With 'key', variables are matched by their keys in the checkpoint, which in TensorFlow 2
            are paths of attributes. That suits a model that was built again under other names,
            such as `dense_3`. By default keys are used only if the source has no distinct names.
        ignore: Patterns for the names of variables, such as 'head/*', that keep their values, or
            that only the source has.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    source: str | os.PathLike[str]
    by: Literal["name", "key"] | None = None
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):  # So that the pipeline prints as text that parses.
            object.__setattr__(self, "source", os.fspath(self.source))

    def run(self, model: Model, ctx: Context) -> None:
        if _is_frozen(model):
            raise UsageError(f"The model is frozen, so it has no weights to set. {_REWRITE_AGAIN}")
        source = open_source(self.source)
        if source.export and _is_frozen(source.export):
            raise UsageError(f"{self.source} is frozen, so it has no weights to take.")
        variables, read = model.variables, _read_by_endpoints(model)
        values = self._match(model, source, read)
        if not values:
            raise UsageError("No variable is left to load.")
        _check_same_tables(model, source)
        new = {name: spec.fetch(source.checkpoint) for name, spec in values.items()}
        tensors = {name: tensor for name, tensor in new.items() if tensor}
        unread = (name for name in tensors if name not in read and not _trains([values[name]]))
        for name in unread:
            _check_not_frozen_in(model, name, variables[name].numpy(), tensors[name].numpy())
        for name, tensor in tensors.items():
            variables[name].assign(tensor.numpy())
        ctx.count("variables", len(tensors))

    def _is_ignored(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.ignore)

    def _match(self, model: Model, source: WeightSource, read: set[str]) -> dict[str, RestoreSpec]:
        ours = entries_of(model)
        named = {name: source.variables[name][0] for name in ours if name in source.variables}
        by_name = self._judged(model, source, read, named)
        by_key = self._judged(model, source, read, _by_key(ours, source.checkpoint))
        if self.by:
            chosen = by_name if self.by == "name" else by_key
        elif not source.has_names:
            chosen = min(by_key, by_name, key=lambda matching: len(matching.faults))
        else:
            chosen = by_name
            for name, spec in by_key.values.items() if not by_key.faults + by_name.faults else ():
                if name in named and spec.key not in (s.key for s in source.variables[name]):
                    raise UsageError(
                        f"The source has one value under the name '{name}', and another under its "
                        f"key '{spec.name}'. Choose with by='name' or by='key'."
                    )
        if faults := chosen.faults:
            lines = [f"The variables do not match those of {self.source}:"]
            lines += [f"  {fault}" for fault in faults[:_LINES_SHOWN]]
            lines += [f"  and {len(faults) - _LINES_SHOWN:,} more"] * (len(faults) > _LINES_SHOWN)
            hint = "All match by their keys, so add by='key'."
            lines.append("Name any that may stay so with `ignore`." if by_key.faults else hint)
            lines += [f"If some are frozen: {_REWRITE_AGAIN}"] * only_restores(model)
            raise UsageError("\n".join(lines))
        return chosen.values

    def _judged(
        self, model: Model, source: WeightSource, read: set[str], pairs: Mapping[str, RestoreSpec]
    ) -> _Matching:
        matching, entries = _Matching(), entries_of(model)
        for name, variable in model.variables.items():
            if self._is_ignored(name):
                continue
            spec, ours = pairs.get(name), f"{variable.dtype}{Shape(variable.shape)}"
            tensor = spec and (spec.fetch(source.checkpoint) or source.checkpoint[spec.name])
            if spec and tensor and (tensor.dtype, tensor.shape) == (variable.dtype, variable.shape):
                matching.values[name] = spec
            elif name in read or not _trains(entries[name]):
                theirs = f"{tensor.dtype}{Shape(tensor.shape)}" if tensor else "missing"
                matching.faults.append(f"'{name}' is {ours} in the model, and {theirs} there")
        taken = {spec.key for spec in pairs.values()}
        for name, specs in source.variables.items():
            is_spare = self._is_ignored(name) or _trains(specs)
            if not is_spare and taken.isdisjoint(spec.key for spec in specs):
                matching.faults.append(f"'{name}' is not in the model")
        return matching


def _is_frozen(model: Model) -> bool:
    return not model.variables or bool(stored_weights(model))


def _trains(specs: Sequence[RestoreSpec]) -> bool:
    return all(_TRAINING_STATE.search(spec.name) for spec in specs)


def _by_key(
    ours: Mapping[str, Sequence[RestoreSpec]], theirs: Checkpoint
) -> dict[str, RestoreSpec]:
    """A checkpoint may hold the model as one attribute, as `tf.train.Checkpoint(model=m)` does."""

    def below(prefix: str) -> dict[str, RestoreSpec]:
        pairs = ((name, spec) for name, specs in ours.items() for spec in specs)
        return {
            name: RestoreSpec.whole(key, theirs[key].dtype)._replace(part=spec.part)
            for name, spec in pairs
            if (key := prefix + spec.name) in theirs
        }

    prefixes = sorted({key[: key.find("/") + 1] for key in theirs.keys()} | {""})  # noqa: SIM118
    return max(map(below, prefixes), key=len)


def _outputs(model: Model) -> list[Node]:
    return [value.node for endpoint in endpoints_of(model) for value in endpoint.top.output_values]


def _read_by_endpoints(model: Model) -> set[str]:
    needed = ancestors(_outputs(model))
    variables = {use.resource for use in resource_uses(needed)}
    variables |= {node for node in needed if node.op in ops.REF_VARIABLES}
    return {resource_id(node).name or node.name for node in variables}


def _check_not_frozen_in(model: Model, name: str, old: Array, new: Array) -> None:
    """Refuses to change a variable that no signature reads, if a constant stands in for it."""
    if old.dtype.kind != "f" or np.array_equal(old, new):
        return
    # Slow to import, and listing the passes imports this module.
    from graphrewrite.execution.staging.scope import Scope

    for node in Scope(model, _outputs(model)).find("Const"):
        tensor = node.outputs[0].constant
        is_alike = tensor and (tensor.size, tensor.dtype.numpy) == (old.size, old.dtype)
        if tensor and is_alike and np.array_equal(tensor.numpy().ravel(), old.ravel()):
            raise UsageError(
                f"The model holds the old value of '{name}' as the constant '{node.name}', and "
                "would go on using that. Export the newer model, and rewrite that instead."
            )


def _check_same_tables(model: Model, source: WeightSource) -> None:
    """Rewriting may have added a table or dropped one, so only a swap counts."""
    ours = _stored_tables(checkpoint_of(model)) | (_vocabularies(model) if source.export else set())
    theirs = _stored_tables(source.checkpoint)
    theirs |= _vocabularies(source.export) if source.export else set()
    if ours - theirs and theirs - ours:
        raise UsageError(
            "The source has other vocabularies, tables or assets, and its weights would not fit "
            "the model's. Rewrite the newer export instead."
        )


def _stored_tables(checkpoint: Checkpoint) -> set[Hashable]:
    """The order of a table's entries means nothing."""
    keys = (key for key in checkpoint.keys() if key.endswith(TABLE_PARTS))  # noqa: SIM118
    return {elements_digest(Tensor(np.sort(checkpoint[key].numpy(), axis=None))) for key in keys}


def _vocabularies(model: Model) -> set[Hashable]:
    meta = meta_graph_of(model)
    names = [Path("assets", asset.filename) for asset in (assets(meta) if meta else ())]
    found: set[Hashable] = {hashlib.sha256(read_side_file(model, n) or b"").digest() for n in names}
    constants = (v.constant for node in ancestors(model.initializers) for v in node.outputs)
    return found | {elements_digest(tensor) for tensor in constants if tensor and tensor.shape}
