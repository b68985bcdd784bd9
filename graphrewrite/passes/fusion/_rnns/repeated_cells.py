"""Finds the steps of a recurrent layer that was unrolled, and rolls them up into a While."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphrewrite import Builder, Context, Graph, Node, Value, ancestors, rule

Step: TypeAlias = dict[Value, Value]
"""From each value of the cell, its operands included, to its counterpart in one step."""

MIN_STEPS = 4  # With fewer, a loop costs as much as it saves.
_MIN_KERNELS = 8  # In a step. A plain RNN has three or four, and would get no fewer.


def chains(graph: Graph) -> list[list[Node]]:
    """Products with the same constant weights, of which each depends on the one before."""
    by_weights: dict[Value, set[Node]] = defaultdict(set)
    for node in graph.find("MatMul"):
        if len(node.inputs) == 2 and node.inputs[1].constant:
            by_weights[node.inputs[1].source].add(node)
    groups = [group for group in by_weights.values() if len(group) >= MIN_STEPS]
    order = graph.sorted() if groups else []
    found = []
    for group in groups:
        longest: dict[Node, list[Node]] = {}
        for node in order:
            before = max((longest.get(p, []) for p in node.producers), key=len, default=[])
            longest[node] = [*before, node] if node in group else before
        inner = {longest[node][-2] for node in group if len(longest[node]) > 1}
        found += [longest[node] for node in order if node in group and node not in inner]
    position = {node: index for index, node in enumerate(order)}
    return sorted((c for c in found if len(c) >= MIN_STEPS), key=lambda c: position[c[0]])


class RepeatedCell:
    """The steps around a chain of products. Declines unless enough of them are alike.

    A step is all that lies between the states which two products in a row read.
    """

    def __init__(self, chain: Sequence[Node], ctx: Context) -> None:
        self._ctx, self._anchor = ctx, chain[-1]
        ctx.require(bool(ctx.siblings(chain[-1:])), "it is in or behind TF1 control flow")
        self._dependent = set(ancestors(chain[:1], lambda node: node.consumers))
        *roots, self._root = map(self._state_read_by, chain[1:])
        self._read_cell(earlier=set(ancestors([roots[-1].node])))
        cell, previous = self._match(self._root), self._match(roots[-1])
        differ = "the steps that share these weights are not alike"
        cell, previous = ctx.require(cell, differ), ctx.require(previous, differ)
        result_of = {new: old for old, new in previous.items() if old.node in self._nodes}
        self._states = {x: result_of[x] for x in self._operands if x in result_of}
        others = [x for x in self._operands if x not in self._states]
        self._sequences = [x for x in others if not _is_same(x, previous[x])]
        self._invariants = [x for x in others if x not in self._sequences]
        ctx.require(bool(self._sequences), "the steps that share these weights read no sequence")
        ctx.require(len(self._nodes) >= _MIN_KERNELS, "its steps have too few kernels to gain")

        self._steps = [cell]
        for step in map(self._match, reversed(roots)):
            if step is None or not self._are_consecutive(step, self._steps[0]):
                break
            self._steps.insert(0, step)
        self._steps += self._last_step(cell)
        ctx.require(len(self._steps) >= MIN_STEPS, differ)
        self._old = {step[x].node: None for step in self._steps for x in self._values}
        self._written = {x: self._shape(x) for x in self._values if self._must_be_written(x)}
        self._check()

    def add_loop(self) -> Node:
        """Adds a While whose variables are a counter, the states and the lists that it writes."""
        b, count, first = Builder(self._anchor), len(self._steps), self._steps[0]
        stacked = {x: b.Pack([step[x] for step in self._steps]) for x in self._sequences}

        def body(b: Builder, time: Value, *carried: Value) -> list[Value]:
            inputs = {x: x for x in self._invariants if not _is_literal(x)}
            inputs |= {x: b.GatherV2(whole, time, 0) for x, whole in stacked.items()}
            inputs |= zip(self._states, carried, strict=False)
            new = b.copy([*self._states.values(), *self._written], inputs=inputs)
            size = len(self._states)
            writes = zip(carried[size:], new[size:], strict=True)
            lists = [b.TensorListSetItem(items, time, item) for items, item in writes]
            return [b.AddV2(time, 1), *new[:size], *lists]

        lists = [
            b.TensorListReserve(shape, count, element_dtype=x.dtype)
            for x, shape in self._written.items()
        ]
        variables = [np.int32(0), *(first[x] for x in self._states), *lists]
        return b.while_loop(lambda b, t, *_: b.Less(t, count), body, variables, name="rnn")[0].node

    def replace(self, outputs: Sequence[Value]) -> None:
        """Puts what stands for the loop's outputs in the place of the steps."""
        b, count = Builder(self._anchor), len(self._steps)
        finals = zip(self._states.values(), outputs[1:], strict=False)
        new = {self._steps[-1][result]: final for result, final in finals}
        lists = outputs[1 + len(self._states) :]
        for (x, shape), items in zip(self._written.items(), lists, strict=False):
            stack = b.TensorListStack(items, shape, element_dtype=x.dtype, num_elements=count)
            parts = b.Unpack(stack, num=count)
            new.update(zip((step[x] for step in self._steps), parts, strict=True))
        for old in [old for old in new if self._escapes(old)]:
            if old.node.named_by:
                old.node.become("Identity", [new[old]])
            else:
                old.redirect(new[old])
        b.graph.remove_unused(self._old)

    def _state_read_by(self, product: Node) -> Value:
        x = product.inputs[0]
        parts = x.node.inputs[:-1] if x.node.op == "ConcatV2" else ()
        return next((part for part in parts[::-1] if part.node in self._dependent), x)

    def _read_cell(self, earlier: set[Node]) -> None:
        """Besides what depends on the state, the cell has the products of its inputs."""
        projecting: set[Node] = set()

        def inner_producers(node: Node) -> list[Node]:
            later = [x for x in node.inputs if x.node not in earlier]
            if node in self._dependent and node.op not in ("MatMul", "ConcatV2"):
                for x in (x for x in later if x.node not in self._dependent):
                    form = self._ctx.linear(x)
                    projecting.update(form.nodes if form and earlier.isdisjoint(form.nodes) else ())
            return [x.node for x in later if x.node in self._dependent or x.node in projecting]

        found = ancestors([self._root.node], inner_producers)
        self._nodes = dict.fromkeys(node for node in self._anchor.graph.sorted() if node in found)
        self._values = [value for node in self._nodes for value in node.outputs]
        inputs = (value for node in self._nodes for value in node.inputs)
        self._operands = list(dict.fromkeys(x for x in inputs if x.node not in self._nodes))

    def _match(self, root: Value) -> Step | None:
        """The step that ends in `root`, if it computes what the cell does."""
        step = {self._root: root}
        for node in reversed(self._nodes):
            other = next(step[value].node for value in node.outputs if value in step)
            if not _are_alike(node, other):
                return None
            pairs = zip(node.outputs + node.inputs, other.outputs + other.inputs, strict=True)
            if not all(_is_same(step.setdefault(ours, theirs), theirs) for ours, theirs in pairs):
                return None
        return step

    def _are_consecutive(self, step: Step, later: Step) -> bool:
        dims = self._ctx.dims
        return (
            all(later[x] is step[result] for x, result in self._states.items())
            and all(_is_same(step[x], later[x]) for x in self._invariants)
            and all(dims(step[x]) == dims(later[x]) is not None for x in self._sequences)
        )

    def _last_step(self, before: Step) -> list[Step]:
        """No product reads its state, so it is looked for."""
        cell_ops, done = {node.op for node in self._nodes}, {x.node for x in before.values()}
        below = ancestors([self._anchor], lambda n: [c for c in n.consumers if c.op in cell_ops])
        for node in below:
            if node.op == self._root.node.op and node not in done:
                step = self._match(node.outputs[min(self._root.index, len(node.outputs) - 1)])
                if step and self._are_consecutive(before, step):
                    return [step]
        return []

    def _escapes(self, value: Value) -> bool:
        return bool(value.node.named_by) or any(n not in self._old for n in value.consumers)

    def _must_be_written(self, x: Value) -> bool:
        steps = self._steps[:-1] if x in self._states.values() else self._steps
        return any(self._escapes(step[x]) for step in steps)

    def _check(self) -> None:
        ctx, steps = self._ctx, self._steps
        for node in self._old:
            is_named = node.control_consumers or (node.named_by and len(node.outputs) > 1)
            ctx.require(not is_named, f"'{node.name}' must keep running in its step")
        operands = [steps[0][x] for x in self._operands]
        operands += [step[x] for step in steps for x in self._sequences]
        above = ancestors(x.node for x in operands)
        ctx.require(all(n not in self._old for n in above), "an input depends on an earlier step")
        for x in self._written:
            shapes = {ctx.dims(step[x]) for step in steps}
            is_uniform = len(shapes) == 1 and None not in shapes
            ctx.require(is_uniform, "the results of its steps are not known to have one shape")
            first = next(step[x] for step in steps if self._escapes(step[x]))
            ctx.require(
                self._inputs_among(above) <= self._inputs_among(ancestors([first.node])),
                f"'{first.node.name}' needs fewer inputs than later steps",
            )

    def _inputs_among(self, nodes: Iterable[Node]) -> set[Node]:
        return {node for node in nodes if node.can_be_fed or self._ctx.has_effects(node)}

    def _shape(self, x: Value) -> Any:
        dims = self._ctx.shape(x).dims or ()
        return np.array([-1 if size is None else size for size in dims], np.int32)


def _is_literal(value: Value) -> bool:
    return value.node.op == "Const" and not value.node.producers and value.literal is not None


def _is_same(x: Value, y: Value) -> bool:
    if x is y or not (_is_literal(x) and _is_literal(y)):
        return x is y
    return (x.dtype, x.shape, repr(x.literal)) == (y.dtype, y.shape, repr(y.literal))


def _are_alike(node: Node, other: Node) -> bool:
    def kind(each: Node) -> object:
        attrs = {name: value for name, value in each.attrs.items() if not name.startswith("_")}
        return each.op, each.device, len(each.inputs), attrs

    is_plain = other.is_pure and not (other.can_be_fed or other.control_inputs)
    return is_plain and kind(node) == kind(other)


@rule("Pack")
def stack_without_unpacking(pack: Node, ctx: Context) -> None:
    """The steps' inputs and results are often unpacked from one tensor, and packed again."""
    unpack = pack.inputs[0].source.node if pack.inputs else pack
    parts = tuple(value.source for value in pack.inputs)
    if unpack.op != "Unpack" or unpack.can_be_fed or unpack.outputs not in (parts, parts[::-1]):
        return
    if rank := ctx.shape(x := unpack.inputs[0]).rank:
        b, axis = Builder(pack), unpack.attrs["axis"] % rank
        x = x if parts == unpack.outputs else b.ReverseV2(x, [axis])
        order = [other for other in range(rank) if other != axis]
        order.insert(pack.attrs["axis"] % rank, axis)
        pack.forward(x if order == sorted(order) else b.Transpose(x, order))
