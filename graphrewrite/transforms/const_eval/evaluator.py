"""Replaces nodes whose inputs are constant with their values, many to one run of TensorFlow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from graphrewrite.analysis.shapes.rules import MAX_ELEMENTS
from graphrewrite.errors import Declined, EditError
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.module import scratch_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.query.node_facts import is_private
from graphrewrite.ir.serde.subgraph_def import bare_node, export_nodes
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.ir.types.tensors import Array, Tensor, stored_bytes
from graphrewrite.pipeline.context import Context
from graphrewrite.runtime import evaluation, shape_functions
from graphrewrite.runtime.shape_functions import Operand
from graphrewrite.transforms.const_eval import result_size
from graphrewrite.transforms.const_eval.foldable import VIEWS, FoldBlockers, is_computed

DEFAULT_MAX_GROWTH = 2**20

_BATCH_BYTES = 2**27  # Of inputs and outputs together. A larger node runs by itself.
_BATCH_NODES = 500
_UNSIZED = "the size of its result cannot be told before it runs"


class Evaluator:
    """Takes the nodes of one graph, producers first. The size of a result is judged before it runs.

    `reveals_shapes` tells whether a result may say something that shape analysis did not know.
    `also` names ops to fold that are otherwise kept, as quantization is.
    """

    def __init__(
        self,
        graph: Graph,
        ctx: Context,
        max_growth: int = DEFAULT_MAX_GROWTH,
        *,
        also: Container[str] = (),
    ) -> None:
        self._graph, self._ctx, self._max_growth = graph, ctx, max_growth
        self._blockers = FoldBlockers(graph, also)
        self._batch: dict[Node, int] = {}  # With the bytes that each node's results may take.
        self._batch_shapes: dict[Value, Shape] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._batch_bytes = 0
        self._folded = 0
        self.reveals_shapes = False

    def fold(self, nodes: Iterable[Node]) -> None:
        """Folds those of `nodes` that it can, and reports the constant ones that it cannot."""
        waiting = list(nodes)
        while waiting:
            folded = self._folded
            declined = {node: why for node in waiting if (why := self._consider(node))}
            self._flush()
            # A node that was too large may since have become the last reader of its input.
            if declined and self._folded > folded:
                waiting = [node for node in waiting if not node.is_removed]
                continue
            for node, reason in declined.items():
                self._ctx.skip(node, reason)
            return

    def _consider(self, node: Node) -> str | None:
        """Folds `node` or takes it into the batch, if it is a candidate, or says why not."""
        if node.is_removed or node.can_be_fed:
            return None
        if node.op == "Identity":
            if node.inputs and node.inputs[0] in self._batch_shapes:
                self._batch[node] = 0  # It stays, but its readers can join the batch.
                self._batch_shapes[node.outputs[0]] = self._batch_shapes[node.inputs[0]]
            return None
        if not all(v in self._batch_shapes or v.constant for v in node.inputs) or not is_computed(
            node
        ):
            return None
        if reason := self._blockers.of(node):
            return reason
        try:
            return self._take(node)
        except EditError as refusal:
            return str(refusal)

    def _take(self, node: Node) -> str | None:
        if any(result_size.expansion(value) > result_size.MAX_EXPANSION for value in node.inputs):
            return (
                f"an input repeats one element over more than {result_size.MAX_EXPANSION >> 20} MiB"
            )
        makes_strings = any(value.dtype is DType.STRING for value in node.outputs)
        shapes = self._output_shapes(node)
        size = result_size.bytes_of(node.outputs, shapes)
        is_sized = size is not None and not makes_strings
        if not is_sized and any(value in self._batch_shapes for value in node.inputs):
            self._flush()
            return self._consider(node)
        if size is None and node.op not in result_size.BOUNDED_OPS:
            return _UNSIZED
        if makes_strings and not result_size.are_strings_bounded(node, size or 0):
            return _UNSIZED
        freed = self._freed_bytes(node)
        if (size or 0) > freed and any(map(self._is_compressed, node.inputs)):
            return "it would expand weights that are stored in 16 bits or fewer"
        allowance = self._max_growth + freed
        if (size or 0) > allowance:
            return self._too_large()
        if node.op in VIEWS and size and (tensor := node.inputs[0].constant):
            original = self._originals.get(tensor, tensor)  # Views of views would nest deeply.
            self._originals[view := _reshaped(original, shapes[0])] = original
            self._replace(node, [view])
            return None
        self._batch[node] = allowance
        self._batch_shapes.update(zip(node.outputs, shapes, strict=True))
        self._batch_bytes += (size or 0) + sum(t.nbytes for v in node.inputs if (t := v.constant))
        # Nothing may build on a result before its true size has been judged.
        if not is_sized or self._batch_bytes > _BATCH_BYTES or len(self._batch) >= _BATCH_NODES:
            self._flush()
        return None

    def _output_shapes(self, node: Node) -> list[Shape]:
        answer = shape_functions.shared().infer(bare_node(node), [*map(self._operand, node.inputs)])
        if answer.rejection is not None:
            raise Declined(f"TensorFlow cannot compute it: {answer.rejection}")
        return [Shape(dims) for dims in answer.dims]

    def _operand(self, value: Value) -> Operand:
        tensor = value.constant
        if tensor is None:
            return Operand(int(value.dtype or DType.INVALID), self._batch_shapes[value].dims)
        # These are the inputs that can decide a size: shapes, and the bounds of a Range.
        may_size = tensor.dtype.is_integer or (tensor.dtype.is_floating and not tensor.shape)
        is_passed = may_size and tensor.size <= MAX_ELEMENTS
        elements = tuple(tensor.numpy().reshape(-1).tolist()) if is_passed else None
        return Operand(int(tensor.dtype), tensor.shape, elements)

    def _is_compressed(self, value: Value) -> bool:
        size = tensor.size if (tensor := value.constant) else self._batch_shapes[value].size
        return result_size.is_narrow(value.dtype) and (size or 0) > MAX_ELEMENTS

    def _freed_bytes(self, node: Node) -> int:
        """The size of the inputs that go when `node` goes."""
        freed = 0
        for value, edges in Counter(node.inputs).items():
            is_last = value.node.use_count == edges and not value.node.named_by
            if is_last and all(map(is_private, _path_to_constant(value)[1:])):
                if tensor := value.constant:
                    freed += stored_bytes(tensor)
                else:
                    freed += result_size.bytes_of([value], [self._batch_shapes[value]]) or 0
        return freed

    def _too_large(self) -> str:
        return f"the model would grow by more than max_growth_bytes={self._max_growth}"

    def _flush(self) -> None:
        allowances, self._batch, self._batch_shapes, self._batch_bytes = self._batch, {}, {}, 0
        self._originals.clear()
        pending = [list(allowances)]
        while pending:
            nodes = _runnable(pending.pop())
            try:
                arrays = _compute(nodes) if nodes else {}
            except EditError as failure:
                if len(nodes) == 1:
                    self._ctx.skip(nodes[0], str(failure))
                else:  # Halving finds the nodes that fail, and still folds the others.
                    pending += [nodes[len(nodes) // 2 :], nodes[: len(nodes) // 2]]
                continue
            members = {node for node in nodes if node.op != "Identity"}
            for node in nodes:
                is_ready = not node.is_removed and all(value.constant for value in node.inputs)
                if node.op == "Identity" or not is_ready:
                    continue
                tensors = [self._hold(value, arrays.pop(value), members) for value in node.outputs]
                if sum(map(result_size.payload, tensors)) > allowances[node]:
                    self._ctx.skip(node, self._too_large())
                else:
                    self._replace(node, tensors)

    def _hold(self, value: Value, array: Array, batch: set[Node]) -> Tensor:
        dtype = value.dtype or DType.INVALID
        if dtype.numpy is not None and dtype.numpy.names:  # Sessions give quantized types plain.
            array = array.view(dtype.numpy)
        is_intermediate = not value.node.named_by and batch.issuperset(value.consumers)
        if is_intermediate and dtype is not DType.STRING:
            return Tensor.lazy(dtype, array.shape, lambda: array)
        return scratch_of(self._graph.model).hold(array)

    def _replace(self, node: Node, tensors: Sequence[Tensor]) -> None:
        is_data_dependent = node.op in result_size.BOUNDED_OPS or node.op in ("Range", "LinSpace")
        with self._ctx.attempt(node):
            replace_with_constants(node, tensors)
            self._ctx.count("nodes folded")
            self._folded += 1
            self.reveals_shapes |= is_data_dependent or any(t.dtype.is_integer for t in tensors)


def replace_with_constants(
    node: Node,
    tensors: Sequence[Tensor],
    *,
    ignoring: Sequence[Value] = (),
    after: Sequence[Node] = (),
) -> None:
    """Replaces `node` with one Const for each output, which waits for the nodes `after`."""
    graph = node.graph
    names = [None] if len(tensors) == 1 else [f"{node.name}/{i}" for i in range(len(tensors))]
    constants = [graph.add_constant(t, name=name) for t, name in zip(tensors, names, strict=True)]
    for constant in constants:
        constant.add_control_inputs(after)
    graph.replace(node, [constant.outputs[0] for constant in constants], ignoring=ignoring)
    if len(constants) > 1:
        graph.remove_unused(constants)


def _runnable(nodes: list[Node]) -> list[Node]:
    """`nodes` without those that read from one that has failed."""
    kept: dict[Node, None] = {}
    for node in nodes:
        if not node.is_removed and all(v.node in kept or v.constant for v in node.inputs):
            kept[node] = None
    return list(kept)


def _compute(nodes: list[Node]) -> dict[Value, Array]:
    excerpt = export_nodes(nodes)
    feeds = {name: t.numpy for value, name in excerpt.inputs.items() if (t := value.constant)}
    arrays = evaluation.compute(excerpt.graph_def, feeds, list(excerpt.outputs.values()))
    return dict(zip(excerpt.outputs, arrays, strict=True))


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """The same elements under another shape. A large tensor is not read for this."""
    dims = [size or 0 for size in shape.dims or ()]
    if tensor.size <= MAX_ELEMENTS or tensor.dtype is DType.STRING:
        return Tensor(tensor.numpy().reshape(dims))
    return Tensor.lazy(tensor.dtype, dims, lambda: tensor.numpy().reshape(dims))


def _path_to_constant(value: Value) -> list[Node]:
    """The Identity nodes behind a value that is constant, and last its Const."""
    path = [value.node]
    while path[-1].op == "Identity":
        path.append(path[-1].inputs[0].node)
    return path
