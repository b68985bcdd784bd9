from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphrewrite import (
    Builder,
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Shape,
    Tensor,
    UsageError,
    Value,
    ancestors,
    ops,
)
from graphrewrite.analysis.example_features import (
    FEATURE,
    FEATURE_DEFAULT,
    FEATURE_PADDING,
    FEATURE_SOURCE,
    trace_examples,
)
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.saved_model.endpoint_io import check_input_keys
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.types.names import NODE_NAME, legal_name
from graphrewrite.passes.serving._endpoints import nodes_run_by, update_endpoint
from graphrewrite.passes.serving._examples.features import check_names
from graphrewrite.passes.serving._examples.parsed_inputs import ParsedInput, add_parser
from graphrewrite.passes.serving._warmup_requests import Translation, translate_requests
from graphrewrite.runtime import schema

_Plan: TypeAlias = Mapping[Endpoint, Sequence[ParsedInput]]


@dataclass(frozen=True, kw_only=True)
class ParseExamples(ModelPass):
    """Replaces inputs with one that takes a batch of serialized tf.Examples.

    Each row of an input comes from the feature that has the input's key. Floats are read from a
    `float_list`, and integers and booleans from an `int64_list`; a request fails if one does not
    fit its input. A feature is required unless it has a default. An input whose second axis is
    unknown takes a list. The lists of a request must be equally long, unless they have a padding.
    The warm-up requests are translated.

    This undoes `unparse_examples`, whose inputs remember their defaults and padding.

    Options:
        input: The key of the new input. With `'inputs'`, a signature that has the outputs for it
            answers the Classify or Regress call of TensorFlow Serving.
        features: The inputs to replace, in each signature that has them. By default, those that
            `unparse_examples` made, or else all but scalars and those that take tf.Examples.
        defaults: What stands for a missing feature, as in `{'age': 0, 'position': [0.5, 0.5]}`.
        padding: What fills up the shorter lists, as in `{'token_ids': 0}`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    input: str = "examples"
    features: Sequence[str] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    padding: Mapping[str, int | float | str | bytes] = field(default_factory=dict)

    def run(self, model: Model, ctx: Context) -> None:
        if not self.input:
            raise UsageError("The key of the new input is empty.")
        before, plan = served_signatures(model), self._plan(model)
        inputs = list(dict.fromkeys(each for own in plan.values() for each in own))
        fixed = {each.name for each in inputs if not each.is_list}
        lists = {each.name for each in inputs if each.is_list and not each.is_sparse}
        check_names("defaults", self.defaults, fixed, "feature of a fixed size")
        check_names("padding", self.padding, lists, "dense list")
        for each in inputs:
            each.take_options(self.defaults, self.padding)
        groups = _groups(plan)
        for group in groups:
            self._check(model, group)
        for group in groups:
            self._replace(model, group)
        ctx.count("features", len(inputs))
        translate_requests(model, before, {e.key: self._translation(plan[e]) for e in plan})

    def _plan(self, model: Model) -> _Plan:
        """Endpoints that share a tensor share its entry."""
        entries: dict[tuple[str, tuple[Value, ...]], ParsedInput] = {}
        found = {
            endpoint: [
                entries.setdefault((key, tensor.values), ParsedInput(key, tensor))
                for key, tensor in endpoint.top.inputs.items()
            ]
            for endpoint in endpoints_of(model)
        }
        were_features = any(each.was_feature for each in entries.values())
        check_names("features", self.features or (), {key for key, _ in entries}, "input")

        def is_chosen(each: ParsedInput, endpoint: Endpoint) -> bool:
            if self.features is not None:
                return each.name in self.features
            if were_features or each.is_scalar:
                return each.was_feature
            is_string = each.dtype is DType.STRING and not each.is_sparse
            return not (
                is_string and trace_examples(each.values[0], nodes_run_by(endpoint), ()).parsers
            )

        chosen = {e: [each for each in own if is_chosen(each, e)] for e, own in found.items()}
        for each in (each for own in chosen.values() for each in own):
            if reason := each.why_no_feature():
                raise UsageError(
                    f"The input '{each.name}' cannot be a feature: {reason}. Change it with "
                    "set_input_shapes, or list the others in `features`."
                )
        if not any(chosen.values()):
            raise UsageError("The model has no input to make a feature of.")
        return {endpoint: own for endpoint, own in chosen.items() if own}

    def _check(self, model: Model, group: _Plan) -> None:
        inputs = [each for own in group.values() for each in own]
        for each in (each for each in inputs if each.batch != inputs[0].batch):
            raise UsageError(
                f"'{inputs[0].name}' is {inputs[0].shape} and '{each.name}' is {each.shape}, so "
                "they share no batch axis. List those that do in `features`."
            )
        owners = {value: each for each in inputs for value in each.values}
        for endpoint in endpoints_of(model):
            own = next((own for e, own in group.items() if e.key == endpoint.key), ())
            run = nodes_run_by(endpoint)
            for value, each in owners.items():
                is_used = value in endpoint.top.output_values or not run.isdisjoint(value.consumers)
                is_used |= value in endpoint.top.input_values
                if is_used and each not in own:
                    raise UsageError(
                        f"The tensor of '{each.name}' is also used by {endpoint}, without that "
                        "key. Drop that one first, with keep_signatures."
                    )
        for endpoint, own in group.items():
            self._check_key(endpoint, set(endpoint.top.inputs) - {each.name for each in own})

    def _check_key(self, endpoint: Endpoint, staying: Collection[str]) -> None:
        if self.input in staying:
            raise UsageError(f"There is already an input '{self.input}' in {endpoint}.")
        if endpoint.key is not None:
            check_input_keys([self.input, *staying], [self.input])
        elif not NODE_NAME.fullmatch(self.input):
            raise UsageError(f"'{self.input}' is not a legal name for a node.")
        elif self.input in endpoint.top.graph and self.input not in endpoint.top.inputs:
            raise UsageError(f"The graph already has a node named '{self.input}'.")

    def _replace(self, model: Model, group: _Plan) -> None:
        graph, b = model.graph, Builder(model.graph)
        users: dict[ParsedInput, list[Endpoint]] = {}
        for endpoint, own in group.items():
            update_endpoint(model, endpoint.key, inputs=dict.fromkeys(each.name for each in own))
            for each in own:
                users.setdefault(each, []).append(endpoint)
        for node in (value.node for each in users for value in each.values):
            if node.op in ops.PLACEHOLDERS and not node.is_pinned:  # Its name is free for an input.
                node.name = graph.unique_name(f"{node.name}/parsed")
        first = next(iter(users))
        batch, name = first.batch, self.input
        if all(endpoint.key for endpoint in group):  # A Session's callers know the old name.
            name = str(first.values[0].node.attrs.get(FEATURE_SOURCE, name))
        examples = b.Placeholder(dtype=DType.STRING, shape=Shape(batch), name=legal_name(name))
        vector = examples if batch else b.ExpandDims(examples, 0)
        # One parser for each set of endpoints, so that none requires the features of another.
        parsers: dict[tuple[Endpoint, ...], list[ParsedInput]] = {}
        for each, endpoints in users.items():
            parsers.setdefault(tuple(endpoints), []).append(each)
        new = {
            k: v for inputs in parsers.values() for k, v in add_parser(b, vector, inputs).items()
        }
        for old, value in new.items():
            _take_over(old, value)
        for endpoint in group:
            outputs = {
                key: new[old]
                for key, tensor in endpoint.top.outputs.items()
                if (old := tensor.values[0]) in new and old.node.inputs != (new[old],)
            }
            update_endpoint(model, endpoint.key, inputs={self.input: examples}, outputs=outputs)
        graph.remove_unused(old.node for old in new)

    def _translation(self, inputs: Sequence[ParsedInput]) -> Translation:
        def translate(given: dict[str, Tensor]) -> dict[str, Tensor]:
            if any(each.name not in given for each in inputs):
                raise ValueError("the request leaves out an input")
            is_batch = bool(inputs[0].batch)
            arrays = [given.pop(each.name).numpy() for each in inputs]
            records = []
            for rows in zip(*arrays, strict=True) if is_batch else [arrays]:
                example = schema.Example()
                for each, row in zip(inputs, rows, strict=True):
                    each.write(row, example.features.feature[each.name])
                records.append(example.SerializeToString(deterministic=True))
            return given | {
                self.input: Tensor(np.array(records if is_batch else records[0], object))
            }

        return translate


def _groups(plan: _Plan) -> list[_Plan]:
    """The endpoints that share inputs, and so will share the new one."""
    tensors = {e: {value for each in own for value in each.values} for e, own in plan.items()}
    groups: list[_Plan] = []
    for endpoint in plan:
        if not any(endpoint in group for group in groups):
            near = ancestors([endpoint], lambda e: (o for o in plan if tensors[o] & tensors[e]))
            groups.append({each: plan[each] for each in plan if each in near})
    return groups


def _take_over(old: Value, new: Value) -> None:
    """A placeholder lives on as an Identity, for whatever waits for it or names it."""
    if old.node.op not in ops.PLACEHOLDERS:
        old.redirect(new)
        return
    old.node.become("Identity", [new])
    for name in (FEATURE, FEATURE_DEFAULT, FEATURE_PADDING, FEATURE_SOURCE):
        old.node.attrs.pop(name, None)
