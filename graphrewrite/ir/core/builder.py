"""`Builder`: adds nodes, functions and loops in the notation of `tf.raw_ops`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphrewrite.errors import EditError, suggestion
from graphrewrite.ir.core import literals
from graphrewrite.ir.core.calls import call_of
from graphrewrite.ir.core.dims import Dim, Symbol, symbols_of
from graphrewrite.ir.core.edits.replace import inherit_placement
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.graph import Graph
from graphrewrite.ir.core.linear import Linear
from graphrewrite.ir.core.node import Node, producers
from graphrewrite.ir.core.tf1_frames import is_pivot, loop_pivots
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.core.type_checks import listed_inputs
from graphrewrite.ir.core.value import Value, check_values
from graphrewrite.ir.types.attr_names import COLOCATION, OUTPUT_SHAPES
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ir.types.names import legal_name
from graphrewrite.ir.types.op_defs import Op
from graphrewrite.ir.types.shapes import Shape
from graphrewrite.runtime import registry

Body: TypeAlias = Callable[..., Any]
"""Takes a `Builder` and the function's arguments, and returns a value or a sequence of them."""


class _NoSuchOp(EditError, AttributeError):
    pass


class Builder:
    """Adds nodes beside a node, or to a graph: `b.Mul(x, 0.5)` returns the product's value.

    Each op is a method. It takes one operand for each input of the op, attributes as keywords, and
    `name`. An operand is a value, a number, an array, or a list of these, and a literal takes the
    dtype that the op asks for. The result is a value; a tuple of them where the op has several
    outputs or a list; or the node where it has none.

    New nodes get the anchor's name scope, device, TF1 loop and cluster marks.
    """

    def __init__(self, anchor: Node | Graph) -> None:
        if not isinstance(anchor, Node | Graph):
            hint = "; write `value.node`" if isinstance(anchor, Value) else ""
            raise EditError(f"a Builder is anchored at a node or a graph, not at {anchor!r}{hint}")
        self._anchor = anchor if isinstance(anchor, Node) else None
        self._graph = anchor.graph if isinstance(anchor, Node) else anchor._index()
        self._scope = anchor.name[: anchor.name.rfind("/") + 1] if self._anchor else ""
        # In a body: the builder around it, and the argument for each of that one's values.
        self._outer: Builder | None = None
        self._captures: dict[Value, Value] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        definition = None if op.startswith("__") else self._graph._model._find_op(op)
        if definition is None:
            raise _NoSuchOp(f"there is no op named '{op}'.{suggestion(op, registry.op_names())}")
        return functools.partial(self._apply, definition)

    @property
    def graph(self) -> Graph:
        """The graph that gets the nodes."""
        return self._graph

    def constant(self, value: Any, dtype: DType | None = None, *, name: str | None = None) -> Value:
        """A Const that holds a `Tensor`, an array or a Python value. A large one stays on disk."""
        return self._constant(value, literals.as_dtype(dtype), name, self._anchor)

    def shape(self, dims: Sequence[int | Dim]) -> Value:
        """An int32 vector of sizes, such as `Context.dims` gives."""
        if all(isinstance(size, int) for size in dims):
            return self.constant(np.array(dims, np.int32))
        packed: Value = self.Pack([self.size(size) for size in dims])
        return packed

    def size(self, size: int | Dim) -> Value:
        """One size as an int32 scalar."""
        factor = size.factor if isinstance(size, Dim) else size
        parts = [self._symbol(symbol) for symbol in symbols_of(size)]
        parts += [self.constant(factor, DType.INT32)] if factor != 1 or not parts else []
        return functools.reduce(self.Mul, parts)

    def reshape(self, x: Value, dims: Sequence[int | Dim]) -> Value:
        """A Reshape, whose target is a constant if just one size is unknown."""
        is_open = sum(isinstance(size, Dim) for size in dims) == 1 and 0 not in dims
        target = [-1 if is_open and isinstance(size, Dim) else size for size in dims]
        reshaped: Value = self.Reshape(x, self.shape(target))
        return reshaped

    def linear(self, form: Linear) -> Value:
        """The matrix that a form stands for, as MatMul and BiasAdd."""
        products = (
            self.MatMul(self.Reshape(x, [-1, len(matrix)]), self.constant(matrix, name="kernel"))
            for x, matrix in form.terms.items()
        )
        total: Value = functools.reduce(self.AddV2, products)
        return (
            self.BiasAdd(total, self.constant(form.bias, name="bias")) if form.bias.any() else total
        )

    def copy(self, values: Sequence[Value], *, inputs: Mapping[Value, Any]) -> tuple[Value, ...]:
        """Computes `values`, of any one graph, here: from `inputs` in place of that map's keys.

        All nodes between the two are copied, with the nodes that they wait for.
        """
        values = listed_inputs(values)
        check_values(inputs)
        given = {old: self._operand(new, old.dtype) for old, new in inputs.items()}
        cut = {old.node: self._graph.control_edges_for([new]) for old, new in given.items()}

        def needed(node: Node) -> list[Node]:
            if node not in node.graph or node.can_be_fed:
                raise EditError(f"the copy reads the input '{node.name}'; map it in `inputs`")
            if not node.inputs:  # `_place` ties it into the anchor's TF1 loop instead.
                cut.update({control: [] for control in node.control_inputs if is_pivot(control)})
            data = [value.node for value in node.inputs if value not in given]
            return data + [control for control in node.control_inputs if control not in cut]

        nodes = ancestors((value.node for value in values if value not in given), needed)
        copies = self._graph.copy(
            reversed(list(nodes)), rename=self._scope.__add__, values=given, controls=cut
        )
        for copy in copies.values():
            copy.attrs.pop(OUTPUT_SHAPES, None)
            self._place(copy, self._anchor)
        return tuple(given.get(v) or copies[v.node].outputs[v.index] for v in values)

    def call(
        self, body: Function | Body, *operands: Any, name: str | None = None, **attrs: Any
    ) -> tuple[Value, ...]:
        """Calls a function, or a new one whose results `body(builder, *arguments)` returns.

        A body may use values from outside it, which become further arguments. Its stateful nodes
        run in the order in which it adds them. `Call.of` on the node gives the function.
        """
        values = [self._operand(operand) for operand in operands]
        if isinstance(body, Function):
            function = body
        else:
            (function,), captured = self._functions({name or "call": body}, values)
            values += captured
        op, implied = call_of(function)
        return self._add(op, values, name, implied | attrs).outputs

    def cond(
        self, predicate: Any, then: Body, otherwise: Body, *, name: str | None = None, **attrs: Any
    ) -> tuple[Value, ...]:
        """An If. Each branch is a body without arguments, as for `call`."""
        stem = name or "cond"
        branches, captured = self._functions({f"{stem}_true": then, f"{stem}_false": otherwise}, [])
        first, second = (_dtypes(branch.results) for branch in branches)
        if first != second:
            raise EditError(f"the branches return {_listed(first)} and {_listed(second)}")
        op = "If" if any(branch.is_stateful for branch in branches) else "StatelessIf"
        attrs |= {"then_branch": branches[0].name, "else_branch": branches[1].name, "Tout": first}
        return self._add(op, [self._operand(predicate), *captured], name, attrs).outputs

    def while_loop(
        self,
        condition: Body,
        body: Body,
        variables: Sequence[Any],
        *,
        name: str | None = None,
        **attrs: Any,
    ) -> tuple[Value, ...]:
        """A While over `variables`, whose last values it returns. The bodies are as for `call`.

        A variable may change its shape, unless the attribute `output_shapes` gives one for each.
        """
        if not isinstance(variables, list | tuple):
            raise EditError("a loop's variables are a list; write them in brackets")
        stem, values = name or "while", [self._operand(variable) for variable in variables]
        shapes = [
            shape if isinstance(shape, Shape) else Shape(shape)
            for shape in attrs.get("output_shapes", [None] * len(values))
        ]
        bodies = {f"{stem}_cond": condition, f"{stem}_body": body}
        (test, step), captured = self._functions(bodies, values, shapes)
        if (returned := _dtypes(step.results)) != _dtypes(values):
            raise EditError(
                f"the body takes {_listed(_dtypes(values))}, but returns {_listed(returned)}"
            )
        if len(test.results) != 1:
            raise EditError("a loop's condition returns one value")
        for argument in step.arguments[len(values) :]:
            step.add_result(argument)
        op = "While" if test.is_stateful or step.is_stateful else "StatelessWhile"
        shapes += [value.shape for value in captured]
        attrs |= {"cond": test.name, "body": step.name, "output_shapes": shapes}
        return self._add(op, [*values, *captured], name, attrs).outputs[: len(values)]

    def _symbol(self, symbol: Symbol) -> Value:
        vector = symbol.tensor
        if not symbol.is_element:
            vector = self.Shape(vector)
        else:
            vector = self.Cast(self.Reshape(vector, [-1]), DstT=DType.INT32)
        at = symbol.index
        element: Value = self.StridedSlice(vector, [at], [at + 1], [1], shrink_axis_mask=1)
        return element

    def _apply(self, op: Op, /, *operands: Any, name: str | None = None, **attrs: Any) -> Any:
        # These describe the node that `**node.attrs` came from, and may not fit the new one.
        attrs = {key: v for key, v in attrs.items() if key not in (COLOCATION, OUTPUT_SHAPES)}
        if op.name == "Const" and "value" in attrs:
            return self.constant(attrs["value"], attrs.get("dtype"), name=name)
        typed = literals.typed_operands(op, operands, attrs)
        sibling = next(literals.values_in([operand for operand, _ in typed]), None)
        beside = self._operand(sibling) if sibling else self._anchor
        inputs = [self._operand(operand, dtype, beside) for operand, dtype in typed]
        attrs = literals.list_attrs(op, operands, inputs) | attrs
        try:
            node = self._add(op.name, inputs, name, attrs)
        except EditError:
            pairs = zip(inputs, typed, strict=True)
            self._graph.remove(
                *(v.node for v, (old, _) in pairs if not any(literals.values_in(old)))
            )
            raise
        is_single = len(op.outputs) == 1 and not op.output_length_attrs
        return node.outputs[0] if is_single else node.outputs if op.outputs else node

    def _operand(
        self, operand: Any, dtype: DType | None = None, beside: Value | Node | None = None
    ) -> Value:
        beside = beside or self._anchor
        if isinstance(operand, Value):
            return self._capture(operand)
        if any(literals.values_in(operand)):  # Such as the shape `[batch, -1]`.
            return self.Pack(operand)
        return self._constant(operand, dtype, None, beside)

    def _capture(self, value: Value) -> Value:
        if value.node.graph is self._graph:
            return value
        if self._outer is None:
            raise EditError(
                f"{value.name} belongs to another graph; in a body, use the body's own builder"
            )
        value = self._outer._capture(value)
        if value not in self._captures:
            assert isinstance(self._graph, Function)
            self._captures[value] = self._graph.add_argument(value)
        return self._captures[value]

    def _constant(
        self, value: Any, dtype: DType | None, name: str | None, beside: Value | Node | None
    ) -> Value:
        tensor = literals.as_tensor(value, dtype, self._graph._model._scratch)
        node = self._graph.add_constant(tensor, dtype=dtype, name=self._name(name or "Const"))
        return self._place(node, beside, is_unnamed=name is None).outputs[0]

    def _add(self, op: str, inputs: list[Value], name: str | None, attrs: dict[str, Any]) -> Node:
        node = self._graph.add(op, inputs, name=self._name(name or op), attrs=attrs)
        return self._place(node, self._anchor, is_unnamed=name is None)

    def _name(self, name: str) -> str:
        return legal_name(self._scope + name)

    def _place(self, node: Node, beside: Value | Node | None, *, is_unnamed: bool = False) -> Node:
        if is_unnamed:
            self._graph._unnamed.add(node)
        if beside is not None and not producers(node):
            node.add_control_inputs(loop_pivots(beside))
        if self._anchor:
            inherit_placement(node, like=self._anchor)
        return node

    def _functions(
        self, bodies: Mapping[str, Body], operands: list[Value], shapes: Sequence[Shape] = ()
    ) -> tuple[list[Function], list[Value]]:
        """New functions with one list of arguments, and the outer values at the end of it."""
        functions: list[Function] = []
        captured: dict[Value, Value] = {}
        for name, body in bodies.items():
            function = self._graph._model._functions.add(legal_name(name).replace("/", "_"))
            arguments = [function.add_argument(operand) for operand in operands]
            for argument, shape in zip(arguments, shapes, strict=False):
                argument.node.attrs[OUTPUT_SHAPES] = [shape]
            inner = Builder(function)
            inner._outer = self
            for value in captured:
                inner._capture(value)
            if (returned := body(inner, *arguments)) is None:
                raise EditError(f"the body of '{name}' returns None; return its values, or []")
            results = returned if isinstance(returned, list | tuple) else [returned]
            for result in [inner._operand(result) for result in results]:
                function.add_result(result)
            _order_effects(function)
            for value in [value for value in inner._captures if value not in captured]:
                for earlier in functions:
                    earlier.add_argument(value)
            captured = inner._captures
            functions.append(function)
        return functions, list(captured)


def _order_effects(function: Function) -> None:
    stateful = [node for node in function if (op := node._definition()) and op.is_stateful]
    for earlier, later in itertools.pairwise(stateful):
        if earlier not in producers(later):
            later.add_control_inputs([earlier])
    function.control_outputs = stateful


def _dtypes(values: Sequence[Value]) -> list[DType | None]:
    return [value.dtype for value in values]


def _listed(dtypes: Sequence[DType | None]) -> str:
    return f"({', '.join(map(str, dtypes))})"
