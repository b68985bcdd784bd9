"""Asks TensorFlow's shape functions about one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from graphrewrite.runtime import isolation, schema, tf_import
from graphrewrite.runtime.schema import Proto

Dims: TypeAlias = tuple[int | None, ...] | None

_Question: TypeAlias = tuple[bytes, tuple["Operand", ...]]
_Elements: TypeAlias = list[tuple[Any, ...] | None]

_MAX_REMEMBERED = 10_000


class Operand(NamedTuple):
    """What is known of an input."""

    dtype: int
    dims: Dims
    elements: tuple[Any, ...] | None = None  # Flat, with None for those that are not known.
    source: str = "Placeholder"  # VariableV2 for a reference; VarHandleOp for a variable's handle.


class Answer(NamedTuple):
    dims: tuple[Dims, ...] = ()  # One for each output, unless the node is rejected.
    rejection: str | None = None


class ShapeFunctions:
    """Asks each distinct question once. A shape function that crashes rejects its node."""

    def __init__(self) -> None:
        self._answers: dict[_Question, Answer] = {}
        self._elements: dict[_Question, _Elements] = {}

    def infer(self, node: Proto, operands: Sequence[Operand]) -> Answer:
        """The shapes that the outputs of a NodeDef have, if it succeeds on such inputs."""
        question = (node.SerializeToString(deterministic=True), tuple(operands))
        if question not in self._answers:
            try:
                self._answers[question] = isolation.call(_infer, *question, ops=[node.op])
            except isolation.Aborted as crash:
                self._answers[question] = Answer(rejection=str(crash))
        return self._answers[question]

    def evaluate(self, node: Proto, operands: Sequence[Operand]) -> _Elements:
        """The elements of each output, for small inputs that are known in full."""
        question = (node.SerializeToString(deterministic=True), tuple(operands))
        if question not in self._elements:
            try:
                self._elements[question] = isolation.call(_evaluate, *question, ops=[node.op])
            except isolation.Aborted:
                self._elements[question] = []
        return self._elements[question]


_shared = ShapeFunctions()


def shared() -> ShapeFunctions:
    """An instance that remembers, up to a limit, what earlier passes have asked."""
    global _shared
    if len(_shared._answers) > _MAX_REMEMBERED:
        _shared = ShapeFunctions()
    return _shared


# The rest runs in the isolated process.


def _infer(node: bytes, operands: Sequence[Operand]) -> Answer:
    operation = _scratch_graph().operation(node, operands)
    if isinstance(operation, str):
        return Answer(rejection=operation)
    shapes = (output.shape for output in operation.outputs)
    return Answer(tuple(None if s.rank is None else tuple(s.as_list()) for s in shapes))


def _evaluate(node: bytes, operands: Sequence[Operand]) -> _Elements:
    operation = _scratch_graph().operation(node, operands)
    return [] if isinstance(operation, str) else list(map(_elements, operation.outputs))


class _ScratchGraph:
    """A graph that is never run, with one node for each question."""

    def __init__(self) -> None:
        self.size = 0
        self._graph = tf_import.tensorflow().Graph()
        self._operands: dict[Operand, Any] = {}

    def operation(self, serialized: bytes, operands: Sequence[Operand]) -> Any:
        """The node in the graph, or why TensorFlow rejects it."""
        tf, node = tf_import.tensorflow(), schema.NodeDef.FromString(serialized)
        self.size += 1
        try:
            inputs = [self._operand(operand) for operand in operands]
            return self._add(node.op, inputs, dict(node.attr))
        except (tf.errors.OpError, ValueError, TypeError, AssertionError, LookupError) as error:
            return str(getattr(error, "message", error)).partition(" for '{{node")[0].strip()

    def _operand(self, operand: Operand) -> Any:
        if operand not in self._operands:
            self._operands[operand] = self._source(operand).outputs[0]
        return self._operands[operand]

    def _source(self, operand: Operand) -> Any:
        tf = tf_import.tensorflow()
        dtype, dims, elements, source = operand
        attr = schema.AttrValue
        if elements is not None and None not in elements:
            tensor = tf.make_tensor_proto(list(elements), tf.as_dtype(dtype), dims)
            return self._add("Const", [], {"dtype": attr(type=dtype), "value": attr(tensor=tensor)})
        if elements is not None and dims is not None and len(dims) == 1:
            # Shape functions see through a Pack to the elements that are constant.
            parts = [Operand(dtype, (), None if item is None else (item,)) for item in elements]
            attrs = {"T": attr(type=dtype), "N": attr(i=len(parts))}
            return self._add("Pack", [self._operand(part) for part in parts], attrs)
        attrs = {"dtype": attr(type=dtype), "shape": attr(shape=tf.TensorShape(dims).as_proto())}
        return self._add(source, [], attrs)

    def _add(self, op: str, inputs: list[Any], attrs: dict[str, Proto]) -> Any:
        return self._graph.create_op(op, inputs, attrs=attrs)


_graph: _ScratchGraph | None = None


def _scratch_graph() -> _ScratchGraph:
    global _graph
    if _graph is None or _graph.size > _MAX_REMEMBERED:
        _graph = _ScratchGraph()
    return _graph


def _elements(tensor: Any) -> tuple[Any, ...] | None:
    from tensorflow.python.framework import tensor_util

    try:
        array = tensor_util.try_evaluate_constant(tensor)
    except tf_import.tensorflow().errors.OpError:
        return None
    return None if array is None else tuple(array.reshape(-1).tolist())
