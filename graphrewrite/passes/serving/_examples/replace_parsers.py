"""Computes the outputs of a parser of tf.Examples from tensors that hold the features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphrewrite import Builder, Call, DType, Graph, Node, Value, ancestors
from graphrewrite.analysis.example_features import Feature, Parser
from graphrewrite.ir.query.node_facts import outputs_by_port
from graphrewrite.passes.serving._operands import add_operands


class Column(NamedTuple):
    """One feature of all examples."""

    values: Value
    dims: tuple[int | None, ...]  # In one example.
    is_padding: Value | None = None


class Target(NamedTuple):
    """A parser by names, which last when its function is copied."""

    path: tuple[tuple[str, int], ...]
    name: str
    features: tuple[Feature, ...]
    takes_all: bool
    is_single: bool  # It takes a scalar. A selection of the examples need not say.

    @staticmethod
    def of(parser: Parser, *, is_single: bool) -> Target:
        path = tuple((hop.node.name, hop.function) for hop in parser.path)
        return Target(path, parser.node.name, parser.features, parser.takes_all, is_single)


def replace_parsers(
    graph: Graph, targets: Sequence[Target], columns: Mapping[bytes, Column], *, is_single: bool
) -> None:
    """`is_single` says that the columns have no batch axis."""
    by_call: dict[str, list[Target]] = {}
    for target in targets:
        if target.path:
            by_call.setdefault(target.path[0][0], []).append(target)
        else:
            _replace(graph[target.name], target, columns, is_single)
    for name, inside in by_call.items():
        needed = {f.key: columns[f.key] for target in inside for f in target.features}
        passed = [v for column in needed.values() for v in (column.values, column.is_padding) if v]
        call = Call.of(graph[name])
        assert call is not None
        functions, arguments = add_operands(call, passed)
        for index, function in enumerate(functions):
            inner = dict(zip(passed, arguments[index], strict=True))
            replace_parsers(
                function,
                [t._replace(path=t.path[1:]) for t in inside if t.path[0][1] == index],
                {
                    key: Column(inner[c.values], c.dims, c.is_padding and inner[c.is_padding])
                    for key, c in needed.items()
                },
                is_single=is_single,
            )


def _replace(
    parser: Node, target: Target, columns: Mapping[bytes, Column], is_single: bool
) -> None:
    b, ports = Builder(parser), outputs_by_port(parser)
    # Where the examples were, there are now the numbers of their rows.
    rows = None if target.takes_all else b.StringToNumber(parser.inputs[0], out_type=DType.INT32)

    def select(values: Value) -> Value:
        if is_single and (rows or not target.is_single):
            values = b.ExpandDims(values, 0)
        if rows:
            values = b.GatherV2(values, rows, 0)
        elif target.is_single and not is_single:
            values = b.Squeeze(values, squeeze_dims=[0])
        return values

    new: dict[Value, Value] = {}
    for feature in target.features:
        column, at = columns[feature.key], feature.position
        values = select(column.values)
        if feature.kind == "dense":
            if (dims := feature.shape.dims or ()) != column.dims:
                batch = b.Shape(rows) if rows else b.shape([] if target.is_single else [-1])
                values = b.Reshape(values, b.ConcatV2([batch, b.constant(dims, DType.INT32)], 0))
            new[ports["dense_values"][at]] = values
            continue
        is_data = _is_data(b, values, column.is_padding and select(column.is_padding))
        indices = b.Where(is_data)
        lengths = b.Sum(b.Cast(is_data, DstT=DType.INT64), -1)
        after_zero = b.Pad(b.Reshape(lengths, [-1]), [[1, 0]])
        new[ports[f"{feature.kind}_values"][at]] = b.GatherNd(values, indices)
        if feature.kind == "ragged":
            splits = ports["ragged_row_splits"][at]
            ends = b.Cumsum(after_zero, 0)
            new[splits] = ends if splits.dtype is DType.INT64 else b.Cast(ends, DstT=splits.dtype)
            continue
        new[ports["sparse_indices"][at]] = indices
        # As the parser's, it is as wide as the longest list, however much padding there is.
        sizes = [b.Shape(lengths, out_type=DType.INT64), b.Max(after_zero, 0, keep_dims=True)]
        new[ports["sparse_shapes"][at]] = b.ConcatV2(sizes, 0)
    parser.graph.replace(parser, [new[value] for value in parser.outputs], ignoring=_fed(parser))
    b.graph.remove_unused(value.node for value in new.values())


def _is_data(b: Builder, values: Value, is_padding: Value | None) -> Value:
    """True up to the last element of each list that is no padding."""
    if is_padding is None:
        everything: Value = b.Fill(b.Shape(values), True)
        return everything
    remaining = b.Cumsum(b.Cast(b.LogicalNot(is_padding), DstT=DType.INT32), -1, reverse=True)
    is_data: Value = b.Greater(remaining, 0)
    return is_data


def _fed(parser: Node) -> list[Value]:
    """A default may come from another input. Nothing is missing any longer, so none is read."""
    return [v for v in parser.inputs[1:] if any(n.can_be_fed for n in ancestors([v.node]))]
