"""Builds a scan anew, with the products of its inputs before the loop and several steps a round."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphrewrite import Builder, Call, Context, Function, Linear, Node, Rules, Shape, Value, ops
from graphrewrite.passes.fusion._rnns.gates import (
    activate_before_split,
    interpolate_in_three_kernels,
)
from graphrewrite.passes.fusion._rnns.gru_cells import GruCell, find_gru_cells
from graphrewrite.passes.fusion._rnns.scans import Scan

REBUILT = "_graphrewrite_rebuilt"
"""An attribute of the loops and calls that are built here."""

_PRODUCTS = ops.MATMULS | {"Einsum", "Conv2D"}
_EXECUTOR = "SINGLE_THREADED_EXECUTOR"
_MAX_STEPS_PER_ROUND = 10
_MAX_NODES_PER_ROUND = 300
_MAX_MULTIPLICATIONS_ON_ONE_THREAD = 2**20  # In one step.
_FEW_ROWS = (
    8  # A step then spends its time reading the weights, which more threads do not speed up.
)
_MIN_WEIGHTS_FOR_THREADS = 2**14  # With fewer, asking for the batch size slows one request.


@dataclass(eq=False)
class _Group:
    """Linear values with the same operands. They are computed side by side, and then split."""

    values: list[Value]
    widths: list[int]
    form: Linear
    projections: list[Value] = field(default_factory=list)  # Its terms that precede the loop.


class UnrolledLoop:
    """Adds the nodes that precede the loop. `run` adds the loop."""

    def __init__(self, scan: Scan, ctx: Context, *, is_on_cpu: bool) -> None:
        self.scan, self._ctx = scan, ctx
        # That executor takes no Switch or Merge, which an inner If or While may become.
        is_flat = not (any(map(Call.of, scan.body)) or scan.body.has_v1_control_flow)
        self._is_single_threaded = is_on_cpu and is_flat
        self._cells = find_gru_cells(scan, ctx) if is_on_cpu else {}
        needed = _needed_values(scan, self._cells)
        self._values = [v for node in scan.body.sorted() for v in node.outputs if v in needed]
        self._groups = _grouped({v: form for v in self._values if (form := scan.linear(v))})
        groups = list(dict.fromkeys(self._groups.values()))
        if groups or not self._cells:
            self._check_gain([group.form for group in groups])

        b = Builder(scan.loop)
        self._invariants = {old: new for old, new in scan.invariants.items() if old in needed}
        self._reads = {old: new for old, new in scan.sequences.items() if old in needed}
        # Each operand that the loop still multiplies has one matrix, for all the groups.
        self._readers: dict[Value, list[_Group]] = defaultdict(list)
        biases: dict[Value, list[Any]] = defaultdict(list)
        for group in groups:
            # The bias goes with the first product. Only on one thread is it free in the loop.
            bias, is_free = group.form.bias, self._is_single_threaded
            for operand in sorted(group.form.terms, key=lambda x: (x in scan.sequences) == is_free):
                if operand in scan.sequences:
                    projection = Linear({scan.sequences[operand]: group.form.terms[operand]}, bias)
                    group.projections.append(_project(b, projection, ctx))
                else:
                    self._readers[operand].append(group)
                    biases[operand].append(bias)
                bias = np.zeros_like(bias)
        joined = {operand: np.hstack(parts) for operand, parts in biases.items()}
        self._biases = {x: b.constant(row, name="bias") for x, row in joined.items() if row.any()}
        self._projections = [projection for group in groups for projection in group.projections]
        self._sequences = [*self._reads.values(), *self._projections]
        self._matrices = {
            operand: b.constant(np.hstack([g.form.terms[operand] for g in readers]), name="kernel")
            for operand, readers in self._readers.items()
        }
        self._shapes = [ctx.shape(state.argument) for state in scan.states]
        self._shapes += [Shape(())] * len(scan.writes)

    def _check_gain(self, forms: list[Linear]) -> None:
        ctx, scan = self._ctx, self.scan
        operands = {operand for form in forms for operand in form.terms}
        ctx.require(bool(operands), "it multiplies nothing by constant float32 or float64 weights")
        is_recurrent = self._is_single_threaded and bool(scan.states and scan.sequences)
        ctx.require(
            is_recurrent or not operands.isdisjoint(scan.sequences),
            "it multiplies no input by constant weights",
        )
        products = {node for form in forms for node in form.nodes if node.op in _PRODUCTS}
        old = sum(ctx.shape(node.inputs[1]).size or 0 for node in products)
        ctx.require(
            sum(matrix.size for form in forms for matrix in form.terms.values()) <= old,
            "it uses one product in several sums, each of which would repeat it",
        )

    def run(self) -> Sequence[Value]:
        """The final states and lists."""
        loop = self.scan.loop
        b = Builder(loop)
        if not self._is_single_threaded:
            return self._loops(b, lowered=bool(loop.attrs.get(ops.LOWERED)))
        weights = sum(self._ctx.shape(matrix).size or 0 for matrix in self._matrices.values())
        if weights < _MIN_WEIGHTS_FOR_THREADS or not self._projections:
            return self._on_one_thread(b)
        most_rows = max(_MAX_MULTIPLICATIONS_ON_ONE_THREAD // weights, _FEW_ROWS)
        sequence = self._projections[0]
        if rows := (self._ctx.shape(sequence).dims or (None, None))[1]:
            return self._on_one_thread(b) if rows <= most_rows else self._on_all_threads(b)
        attrs: dict[str, Any] = {ops.LOWERED: True, ops.EQUAL_BRANCHES: True}
        return b.cond(
            b.LessEqual(b.GatherV2(b.Shape(sequence), 1, 0), most_rows),
            self._on_one_thread,
            self._on_all_threads,
            name="rnn",
            output_shapes=self._shapes,
            **attrs,
        )

    def _on_one_thread(self, b: Builder) -> Sequence[Value]:
        def run(b: Builder) -> Sequence[Value]:
            assert isinstance(b.graph, Function)
            b.graph.attrs["_noinline"] = True
            return self._loops(b, lowered=False)

        finals = b.call(run, name="rnn", executor_type=_EXECUTOR, **{REBUILT: True})
        self._simplified(finals[0].node)
        return finals

    def _on_all_threads(self, b: Builder) -> Sequence[Value]:
        """The steps take so long that several in a round would only add to the graph."""
        return self._loop(b, self._initial_variables(b), 1, lowered=True)[1:]

    def _simplified(self, node: Node) -> Function:
        """The body of a new call or loop, with fewer kernels for its gates."""
        call = Call.of(node)
        assert call is not None
        rules = Rules([activate_before_split, interpolate_in_three_kernels])
        rules.run(call.functions[-1], self._ctx)
        return call.functions[-1]

    def _loops(self, b: Builder, *, lowered: bool) -> Sequence[Value]:
        """If `lowered`, TensorFlow makes TF1 loops of them."""
        scan, variables = self.scan, self._initial_variables(b)
        size = self._steps_per_round()
        if self._is_single_threaded and size == scan.length:
            return self._round(size, b, *map(b.Identity, variables))
        variables = self._loop(b, variables, size, lowered)
        if size > 1 and (scan.length is None or scan.length % size):
            variables = self._loop(b, variables, 1, lowered)
        return variables[1:]

    def _initial_variables(self, b: Builder) -> list[Value]:
        return [
            b.constant(np.int32(0)),
            *(state.initial for state in self.scan.states),
            *(write.initial for write in self.scan.writes),
        ]

    def _steps_per_round(self) -> int:
        """Where the length is known, one that leaves no steps over is preferred."""
        length = self.scan.length
        most = min(_MAX_STEPS_PER_ROUND, max(_MAX_NODES_PER_ROUND // len(self._values), 1))
        if length is None:
            return (most + 1) // 2
        most = min(most, length)
        return next((size for size in range(most, most // 3, -1) if length % size == 0), most)

    def _loop(self, b: Builder, variables: list[Value], size: int, lowered: bool) -> list[Value]:
        """Counts rounds, since XLA miscounts a loop whose counter grows by more than 1.

        The first variable is the number of steps done. With a `size` above 1 it must start at 0.
        """

        def steps(b: Builder, rounds: Value) -> Value:
            return b.Mul(rounds, size) if size > 1 else rounds

        def one_round(b: Builder, index: Value, *carried: Value) -> list[Value]:
            return [b.AddV2(index, 1), *self._round(size, b, steps(b, index), *carried)]

        count = b.FloorDiv(self.scan.count, size) if size > 1 else self.scan.count
        finals = b.while_loop(
            lambda b, index, *_: b.Less(index, count),
            one_round,
            variables,
            name="rnn",
            output_shapes=[Shape(()), *self._shapes],
            parallel_iterations=self.scan.loop.attrs["parallel_iterations"],
            **dict.fromkeys([REBUILT, ops.LOWERED] if lowered else [REBUILT], True),
        )
        body = self._simplified(finals[0].node)
        # Grappler fuses these only if they are placed, which nothing in an unlowered loop is.
        # Unfused, a MatMul of one row wakes the thread pool, which takes longer than the product.
        for node in (
            body.find("MatMul", "BiasAdd") if self._is_single_threaded and not lowered else ()
        ):
            node.device = "/device:CPU:0"
        return [steps(b, finals[0]), *finals[1:]]

    def _round(self, size: int, b: Builder, start: Value, *carried: Value) -> list[Value]:
        scan = self.scan
        states, lists = list(carried[: len(scan.states)]), list(carried[len(scan.states) :])
        times = b.AddV2(start, np.arange(size, dtype=np.int32))
        elements = {s: b.Unpack(b.GatherV2(s, times, 0), num=size) for s in self._sequences}
        # An Identity brings a value from outside into the body.
        invariants = {old: b.Identity(new) for old, new in self._invariants.items()}
        for offset, time in enumerate(b.Unpack(times, num=size)):
            current = {sequence: parts[offset] for sequence, parts in elements.items()}
            values = invariants | dict.fromkeys(scan.counters, time)
            values |= {read: current[sequence] for read, sequence in self._reads.items()}
            values |= {state.argument: new for state, new in zip(scan.states, states, strict=True)}
            self._step(b, values, current)
            states = [values[state.result] for state in scan.states]
            for slot, write in enumerate(scan.writes):
                if write.keeps_all or offset == size - 1:
                    index = time if write.keeps_all else 0
                    lists[slot] = b.TensorListSetItem(lists[slot], index, values[write.item])
        return [*states, *lists]

    def _step(self, b: Builder, values: dict[Value, Value], current: dict[Value, Value]) -> None:
        """Adds one step, and the counterpart of each value of the old body to `values`."""

        @functools.cache
        def products(operand: Value) -> dict[_Group, Value]:
            readers = self._readers[operand]
            product = b.MatMul(values[operand], self._matrices[operand])
            if bias := self._biases.get(operand):
                product = b.BiasAdd(product, bias)
            parts = _split(b, product, [group.form.width for group in readers])
            return dict(zip(readers, parts, strict=True))

        for value in self._values:
            if value in values:
                continue
            if cell := self._cells.get(value):
                values[value] = b.GRUBlockCell(values[cell.x], values[cell.h], *cell.weights)[-1]
            elif group := self._groups.get(value):
                terms = [current[projection] for projection in group.projections]
                terms += [products(x)[group] for x in group.form.terms if x in self._readers]
                total = functools.reduce(b.AddV2, terms)
                values.update(zip(group.values, _split(b, total, group.widths), strict=True))
            else:
                copy = self._copy(b, value.node, values)
                for old, new in zip(value.node.outputs, copy.outputs, strict=True):
                    values.setdefault(old, new)

    def _copy(self, b: Builder, node: Node, values: dict[Value, Value]) -> Node:
        inputs = {value: values[self.scan.origin(value)] for value in node.inputs}
        # Nothing in the body has effects, so its control edges order nothing that can be seen.
        controls = dict.fromkeys(node.control_inputs, ())
        copy = b.graph.copy([node], values=inputs, controls=controls)[node]
        if self._is_single_threaded:  # That executor cannot send to another CPU device.
            copy.device = ""
        return copy


def _needed_values(scan: Scan, cells: dict[Value, GruCell]) -> set[Value]:
    """What a step must have, given that products with the sequences precede the loop."""
    pending = [*(state.result for state in scan.states), *(write.item for write in scan.writes)]
    needed = set()
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if cell := cells.get(value):
            pending += [cell.x, cell.h]
        elif form := scan.linear(value):
            pending += [operand for operand in form.terms if operand not in scan.sequences]
        elif value not in scan.sequences:
            pending += map(scan.origin, value.node.inputs)
    return needed


def _grouped(forms: dict[Value, Linear]) -> dict[Value, _Group]:
    by_operands: dict[frozenset[Value], list[Value]] = defaultdict(list)
    for value, form in forms.items():
        by_operands[frozenset(form.terms)].append(value)
    groups: dict[Value, _Group] = {}
    for members in by_operands.values():
        parts = [forms[value] for value in members]
        group = _Group(members, [part.width for part in parts], Linear.concat(parts))
        groups |= dict.fromkeys(members, group)
    return groups


def _project(b: Builder, form: Linear, ctx: Context) -> Value:
    """A form of one sequence, for all steps in one product."""
    (sequence,), rows = form.terms, b.linear(form)
    leading = (ctx.dims(sequence) or ())[:2]
    if any(isinstance(size, int) for size in leading):
        return b.reshape(rows, [*leading, form.width])
    shape = b.ConcatV2([b.Slice(b.Shape(sequence), [0], [2]), [form.width]], 0)
    projected: Value = b.Reshape(rows, shape)
    return projected


def _split(b: Builder, value: Value, widths: list[int]) -> Sequence[Value]:
    parts: Sequence[Value] = [value]
    if len(set(widths)) > 1:
        parts = b.SplitV(value, np.array(widths, np.int32), 1, num_split=len(widths))
    elif len(widths) > 1:
        parts = b.Split(1, value, num_split=len(widths))
    return parts
