"""Puts an encoded weight in the place of its Const, with the nodes that expand it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Set

from graphrewrite import Builder, Model, Node, Value, ancestors, ops
from graphrewrite.ir.saved_model import savers, training_state
from graphrewrite.ir.saved_model.init_op import add_initializers
from graphrewrite.ir.types.tensors import Array
from graphrewrite.passes.precision._encodings import Encoded
from graphrewrite.passes.precision._lookups import find_lookups, remove_table


class Expander:
    """Rewrites weights one by one. `finish` then hands the expansions to the init op."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._assignments: list[Node] = []
        self._handles: dict[tuple[Encoded, object], Value] = {}
        self._shared_names = {
            node.attrs.get("shared_name") or node.name
            for graph in model.graphs
            for node in graph.find(*ops.VARIABLES)
        }

    def can_expand_at_load(self, weight: Node) -> bool:
        """Whether the init op can fill a variable for a Const before anything reads it."""
        graph = self._model.graph
        if self._model.kind != "saved_model" or weight.graph is not graph:
            return False
        is_in_a_frame = weight.control_inputs and graph.has_v1_control_flow
        return not (is_in_a_frame or weight.tpu_replicate or weight in self._read_while_loading)

    def replace(self, weight: Node, encoded: Encoded) -> None:
        """Everything that read `weight` keeps its name and its dtype."""
        if lookups := find_lookups(weight):
            self._expand_after(lookups, weight, encoded)
            remove_table(weight)
        elif self.can_expand_at_load(weight):
            weight.become("ReadVariableOp", [self._variable(weight, encoded, _expanded)])
        else:
            _take_over(weight, _expanded(weight, encoded))

    def finish(self) -> None:
        if self._assignments:
            add_initializers(self._model, self._assignments)
            for init in self._model.initializers:  # An export's own init op is mostly empty.
                idle = [n for n in init.control_inputs if n.op == "NoOp" and not n.control_inputs]
                init.remove_control_inputs(idle)

    @functools.cached_property
    def _read_while_loading(self) -> Set[Node]:
        model, saver = self._model, savers.saver_of(self._model)
        entries = (e for e in training_state.init_entries(model) if not e.only_lists)
        roots = [*model.initializers, *(node for entry in entries for node in entry.nodes)]
        return ancestors([*roots, saver.restore] if saver else roots)

    def _expand_after(self, lookups: list[Node], weight: Node, encoded: Encoded) -> None:
        if len(encoded.pieces) == 1:
            table = _joined(weight, encoded)
        else:
            handle = self._variable(weight, encoded, _joined)
            table = Builder(weight).ReadVariableOp(handle, dtype=encoded.pieces[0].dtype)
        # A scale that all rows share loses their axis, since the ids may have any rank.
        by_row = [scale.ndim > 0 and len(scale) > 1 for scale in encoded.scales]
        arrays = (
            s if r or not s.ndim else s[0] for s, r in zip(encoded.scales, by_row, strict=True)
        )
        scales = _scales(weight, arrays)
        for lookup in lookups:
            b, ids = Builder(lookup), lookup.inputs[1]
            factors = [
                b.GatherV2(scale, ids, 0, name=_name(lookup, "scales")) if is_by_row else scale
                for scale, is_by_row in zip(scales, by_row, strict=True)
            ]
            rows = b.GatherV2(table, ids, 0, name=_name(lookup, "rows"))
            _take_over(lookup, _decode(lookup, rows, factors))

    def _variable(
        self, weight: Node, encoded: Encoded, compute: Callable[[Node, Encoded], Value]
    ) -> Value:
        """The handle of a variable that the init op sets. Consts of one tensor share it."""
        if (encoded, compute) not in self._handles:
            value, graph, name = compute(weight, encoded), weight.graph, f"{weight.name}_expanded"
            while name in self._shared_names:
                name += "_"
            self._shared_names.add(name)
            attrs = {"dtype": value.dtype, "shape": weight.outputs[0].shape, "shared_name": name}
            (handle,) = graph.add("VarHandleOp", name=name, attrs=attrs).outputs
            handle.node.requested_device = weight.requested_device
            assignment = graph.add("AssignVariableOp", [handle, value], name=f"{name}/assign")
            self._assignments.append(assignment)
            self._handles[encoded, compute] = handle
        return self._handles[encoded, compute]


def _name(node: Node, role: object) -> str:
    """A name for a Builder, which adds the scope of `node`."""
    return f"{node.name.rpartition('/')[2]}_{role}"


def _joined(weight: Node, encoded: Encoded) -> Value:
    b = Builder(weight)
    pieces = [b.constant(piece, name=_name(weight, piece.dtype)) for piece in encoded.pieces]
    return pieces[0] if len(pieces) == 1 else b.ConcatV2(pieces, 0, name=_name(weight, "joined"))


def _scales(weight: Node, arrays: Iterable[Array]) -> list[Value]:
    return [Builder(weight).constant(array, name=_name(weight, "scale")) for array in arrays]


def _expanded(weight: Node, encoded: Encoded) -> Value:
    return _decode(weight, _joined(weight, encoded), _scales(weight, encoded.scales))


def _decode(node: Node, small: Value, scales: list[Value]) -> Value:
    """`small` times the scales, in the dtype of `node`. Those of a 16-bit weight are float32."""
    b, dtype = Builder(node), node.outputs[0].dtype
    value: Value = b.Cast(
        small, DstT=scales[0].dtype if scales else dtype, name=_name(node, "cast")
    )
    for scale in scales:
        value = b.Mul(value, scale, name=_name(node, "scaled"))
    return value if value.dtype is dtype else b.Cast(value, DstT=dtype, name=_name(node, "cast"))


def _take_over(node: Node, value: Value) -> None:
    """Makes `node` compute what the new and unused node of `value` does."""
    last = value.node
    node.become(last.op, last.inputs, attrs={"DstT": value.dtype} if last.op == "Cast" else None)
    node.graph.remove(last)
