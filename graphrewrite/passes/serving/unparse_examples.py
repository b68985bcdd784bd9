from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar

from graphrewrite import (
    Builder,
    Context,
    DType,
    Guarantee,
    Model,
    ModelPass,
    Node,
    Tensor,
    UsageError,
    Value,
)
from graphrewrite.analysis.example_features import Feature, Parser, trace_examples
from graphrewrite.display import listed
from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.saved_model.endpoints import Endpoint, endpoints_of
from graphrewrite.ir.types.shapes import completed
from graphrewrite.passes.serving._endpoints import find_key, nodes_run_by, update_endpoint
from graphrewrite.passes.serving._examples.feature_inputs import FeatureInput, input_keys
from graphrewrite.passes.serving._examples.features import check_names
from graphrewrite.passes.serving._examples.replace_parsers import Column, Target, replace_parsers
from graphrewrite.passes.serving._warmup_requests import Translation, translate_requests


@dataclass(frozen=True, kw_only=True)
class UnparseExamples(ModelPass):
    """Replaces an input of serialized tf.Examples with one input for each feature.

    Each input has its feature's name, type and shape, behind the batch axis if the examples had
    one. All are required: for a missing feature, send the default that `inspect` shows. Every
    signature that takes the tensor changes, under whichever key. The warm-up requests are
    translated, and those for Classify and Regress become Predict requests.

    A `VarLenFeature` or a ragged feature becomes a matrix with one list in each row. The padding
    at the end of a row is dropped, however much there is, and the same value before other data is
    data. So the only list that cannot be sent is one that ends in the padding value: `''`, -1 or
    NaN, unless `padding` names another. A `FixedLenSequenceFeature` is sent as its parser returned
    it: padded with its own default, to the longest list of the request.

    The parsers may be inside calls, conditionals and While loops, and may get a selection of the
    examples, as under `tf.map_fn`. The pass refuses if anything else reads the examples, or if two
    parsers disagree about a feature's type or size. A name that a loader cannot take, such as
    `class`, gets underscores.

    Options:
        input: The key of the input; in a bare graph, its node. By default, each signature's one
            input that is parsed.
        padding: The padding of some lists, as in `{'offsets': -9999}`. With `None`, every element
            is data, and the lists of a request are equally long.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    input: str | None = None
    padding: Mapping[str, int | float | str | bytes | None] = field(default_factory=dict)

    def run(self, model: Model, ctx: Context) -> None:
        before = served_signatures(model)
        runs = {endpoint: nodes_run_by(endpoint) for endpoint in endpoints_of(model)}
        edits = [_Edit(value, runs, self.padding, ctx) for value in self._inputs(model, runs)]
        features = (each.feature for edit in edits for each in edit.inputs.values())
        lists = {feature.name for feature in features if feature.kind != "dense"}
        check_names("padding", self.padding, lists, "sparse or ragged feature")
        for edit in edits:
            edit.apply(model)
            ctx.count("features", len(edit.inputs))
        translations = {e.key: edit.translation(e) for edit in edits for e in edit.keys}
        translate_requests(model, before, translations)

    def _inputs(self, model: Model, runs: Mapping[Endpoint, Set[Node]]) -> list[Value]:
        if self.input is not None:
            find_key(model, "inputs", self.input)
        found: dict[Value, None] = {}
        obstacles = []
        for endpoint, run in runs.items():
            parsed = {}
            for key, tensor in endpoint.top.inputs.items():
                is_meant = self.input is None or key == endpoint.key_for(self.input)
                if is_meant and tensor.is_dense and tensor.values[0].dtype is DType.STRING:
                    parsing = trace_examples(tensor.values[0], run, ())
                    if parsing.parsers:
                        parsed[key] = tensor.values[0]
                    elif parsing.obstacle:
                        obstacles.append(f" As for '{key}', {parsing.obstacle}.")
            if len(parsed) > 1:
                raise UsageError(f"{listed([*parsed])} all take tf.Examples. Name one as `input`.")
            found |= dict.fromkeys(parsed.values())
        if not found:
            what = "No input reaches" if self.input is None else f"'{self.input}' does not reach"
            raise UsageError(f"{what} a parser of tf.Examples.{''.join(obstacles[:1])}")
        return list(found)


class _Edit:
    """The replacement of one tensor, in all endpoints that feed it. Making it changes nothing."""

    def __init__(
        self,
        examples: Value,
        runs: Mapping[Endpoint, Set[Node]],
        padding: Mapping[str, object],
        ctx: Context,
    ) -> None:
        self._examples, self._ctx = examples, ctx
        self.keys = {
            endpoint: key
            for endpoint in runs
            for key, tensor in endpoint.top.inputs.items()
            if tensor.values == (examples,)
        }
        self._key = next(iter(self.keys.values()))
        self._run = set[Node]().union(*(runs[endpoint] for endpoint in self.keys))
        fetched = [value for endpoint in self.keys for value in endpoint.top.output_values]
        parsing = trace_examples(examples, self._run, fetched)
        if parsing.obstacle:
            raise self._refusal(parsing.obstacle)
        for endpoint, run in runs.items():
            if endpoint not in self.keys and any(n in run for n in examples.consumers):
                raise self._refusal(f"{endpoint} computes it; drop that one with keep_signatures")
        self._targets = [self._target(each, parsing.reads_rank) for each in parsing.parsers]
        self._dims = self._input_dims()
        readings: dict[bytes, list[Feature]] = {}
        for feature in (feature for parser in parsing.parsers for feature in parser.features):
            readings.setdefault(feature.key, []).append(feature)
        if not readings:
            raise self._refusal("its parser has no feature")
        self.inputs = {key: FeatureInput.of(readings[key], padding) for key in sorted(readings)}
        self._names = self._new_keys()
        self._needed = {e: _features_in(parsing.parsers, runs[e]) for e in self.keys}
        # Something may still want the number of examples, and takes it from this feature.
        self._counted = max(self.inputs, key=lambda k: sum(k in n for n in self._needed.values()))

    def apply(self, model: Model) -> None:
        graph, old, source = model.graph, self._examples, self._examples.node.name
        for endpoint, key in self.keys.items():
            update_endpoint(model, endpoint.key, inputs={key: None})
        if old.node.name in self._names.values() and not old.node.is_pinned:
            old.node.name = old.node.graph.unique_name(f"{old.node.name}/examples")
        columns = {
            key: each.add_to(graph, self._names[key], self._dims[:1], source)
            for key, each in self.inputs.items()
        }
        self._publish(model, columns)
        # It depends on no input yet, so the parsers are free to stop reading it.
        b = Builder(graph)
        stand_in = b.Identity(b.constant("0"), name="row_numbers").node
        for node, slot in old.uses:
            if node in self._run:
                node.set_input(slot, stand_in.outputs[0])
        for node in old.node.control_consumers if len(old.node.outputs) == 1 else ():
            if node in self._run:  # A tensor that is fed is there from the start.
                node.remove_control_inputs([old.node])
        replace_parsers(graph, self._targets, columns, is_single=not self._dims)
        if self._dims and not stand_in.is_removed:
            (zero,) = stand_in.inputs
            stand_in.set_input(0, self._row_numbers(b, columns[self._counted].values))
            graph.remove(zero.node)
            for endpoint in (each for each in self.keys if stand_in in nodes_run_by(each)):
                self._needed[endpoint].add(self._counted)
            self._publish(model, columns)
        if old.node.op == "Placeholder" and not (old.node.use_count or old.node.is_pinned):
            graph.remove(old.node, drop_bookkeeping=True)
        self._explain()

    def translation(self, endpoint: Endpoint) -> Translation:
        def translate(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            if (given := inputs.pop(self.keys[endpoint], None)) is None:
                raise ValueError("the request has no examples")
            records = given.numpy().ravel().tolist()
            for key in sorted(self._needed[endpoint]):
                each = self.inputs[key]
                rows = each.rows_of(records)
                if each.loses_data(rows):
                    self._ctx.warn(
                        f"In a warm-up request, a list of '{each.feature.name}' ends in its "
                        "padding value. If that is data, name another in `padding`."
                    )
                inputs[self._names[key]] = each.stack(rows, [len(records)] if self._dims else [])
            return inputs

        return translate

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"The input '{self._key}' cannot be replaced: {reason}.")

    def _target(self, parser: Parser, reads_rank: bool) -> Target:
        node, examples = parser.node, parser.node.inputs[0]
        rank = {"ParseSingleExample": 0, "ParseExample": 1}.get(node.op, examples.shape.rank)
        if rank is None:
            rank = self._ctx.shape(examples).rank
        if rank is None and reads_rank and parser.takes_all:
            raise self._refusal(
                f"the rank that '{node.name}' takes is unknown; use set_input_shapes"
            )
        for feature in () if parser.takes_all else parser.features:
            if feature.kind == "dense" and feature.is_list:
                raise self._refusal(
                    f"'{node.name}' pads '{feature.name}' for only some of the examples, and the "
                    "padding cannot be told from data"
                )
        return Target.of(parser, is_single=rank == 0)

    def _input_dims(self) -> tuple[int | None, ...]:
        endpoint = next(iter(self.keys))
        shape = completed(endpoint.top.inputs[self._key].shape, self._examples.shape)
        if shape.dims is None:
            is_single = all(target.is_single and target.takes_all for target in self._targets)
            return () if is_single else (None,)
        if any(size != 1 for size in shape.dims[1:]):
            raise self._refusal(f"it is {shape}, with more than one example in a row")
        return shape.dims

    def _new_keys(self) -> dict[bytes, str]:
        others = {key for e, own in self.keys.items() for key in e.top.inputs if key != own}
        if is_bare := any(endpoint.key is None for endpoint in self.keys):
            others |= {n.name for n in self._examples.node.graph if n is not self._examples.node}
        names = [each.feature.name for each in self.inputs.values()]
        return dict(zip(self.inputs, input_keys(names, others, is_bare=is_bare), strict=True))

    def _publish(self, model: Model, columns: Mapping[bytes, Column]) -> None:
        for endpoint, needed in self._needed.items():
            inputs = {self._names[key]: columns[key].values for key in sorted(needed)}
            update_endpoint(model, endpoint.key, inputs=inputs)

    def _row_numbers(self, b: Builder, feature: Value) -> Value:
        """Strings in the shape of the examples, for the nodes that count, move or select those."""
        count = b.StridedSlice(b.Shape(feature), [0], [1], [1], shrink_axis_mask=1)
        numbers: Value = b.AsString(b.Range(0, count, 1))
        return b.Reshape(numbers, [-1, *self._dims[1:]]) if self._dims[1:] else numbers

    def _explain(self) -> None:
        padded: dict[str, list[str]] = {}
        for key, each in self.inputs.items():
            if self._names[key] != each.feature.name:
                self._ctx.warn(
                    f"The feature '{each.feature.name}' is the input '{self._names[key]}'."
                )
            if each.feature.is_optional and not each.feature.is_list and each.default is None:
                self._ctx.warn(
                    f"No one constant is the default of '{each.feature.name}', so no value of the "
                    "input may stand for a missing feature."
                )
            if each.drops_padding and each.padding is not None:
                text = repr(each.padding.tolist()[0]).removeprefix("b")
                padded.setdefault(text, []).append(self._names[key])
        if padded:
            parts = "; ".join(f"{text} in {listed(keys)}" for text, keys in padded.items())
            self._ctx.warn(
                f"At the end of a list, these values are padding: {parts}. Where one can be data, "
                "name another in `padding`."
            )


def _features_in(parsers: Sequence[Parser], run: Set[Node]) -> set[bytes]:
    own = (each for each in parsers if (each.path[0].node if each.path else each.node) in run)
    return {feature.key for parser in own for feature in parser.features}
