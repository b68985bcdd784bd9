"""Asks TensorFlow's shape functions about one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from graphrewrite.runtime import schema, tf_import
from graphrewrite.runtime.schema import Proto

Dims: TypeAlias = tuple[int | None, ...] | None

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
    """Builds each distinct question once, as a node in a graph that is never run."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._operands: dict[Operand, Any] = {}
        self._operations: dict[tuple[bytes, tuple[Operand, ...]], Any] = {}
        self._elements: dict[Any, list[tuple[Any, ...] | None]] = {}

    def infer(self, node: Proto, operands: Sequence[Operand]) -> Answer:
        """The shapes that the outputs of a NodeDef have, if it succeeds on such inputs."""
        operation = self._operation(node, operands)
        if isinstance(operation, str):
            return Answer(rejection=operation)
        shapes = (output.shape for output in operation.outputs)
        return Answer(tuple(None if s.rank is None else tuple(s.as_list()) for s in shapes))

    def evaluate(self, node: Proto, operands: Sequence[Operand]) -> list[tuple[Any, ...] | None]:
        """The elements of each output, for small inputs that are known in full."""
        operation = self._operation(node, operands)
        if isinstance(operation, str):
            return []
        if operation not in self._elements:
            self._elements[operation] = [_elements(output) for output in operation.outputs]
        return self._elements[operation]

    def _operation(self, node: Proto, operands: Sequence[Operand]) -> Any:
        """The node in the graph, or why TensorFlow rejects it."""
        key = (node.SerializeToString(deterministic=True), tuple(operands))
        if key not in self._operations:
            tf = tf_import.tensorflow()
            if self._graph is None:
                self._graph = tf.Graph()
            try:
                inputs = [self._operand(operand) for operand in operands]
                self._operations[key] = self._add(node.op, inputs, dict(node.attr))
            except (tf.errors.OpError, ValueError, TypeError, AssertionError, LookupError) as error:
                text = str(getattr(error, "message", error))
                self._operations[key] = text.partition(" for '{{node")[0].strip()
        return self._operations[key]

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


_shared = ShapeFunctions()


def shared() -> ShapeFunctions:
    """An instance that remembers, up to a limit, what earlier passes have asked."""
    global _shared
    if len(_shared._operations) > _MAX_REMEMBERED:
        _shared = ShapeFunctions()
    return _shared


def _elements(tensor: Any) -> tuple[Any, ...] | None:
    from tensorflow.python.framework import tensor_util

    try:
        array = tensor_util.try_evaluate_constant(tensor)
    except tf_import.tensorflow().errors.OpError:
        return None
    return None if array is None else tuple(array.reshape(-1).tolist())
