"""Statements of Switch and Merge nodes, wired as TF1's `cond` and `while_loop` wire them."""

import numpy as np

from tests.generated import dataflow, functions
from tests.generated.scopes import BOOL, INT, MATRIX, MUTABLE, READ_ONLY, Scope


def cond(scope):
    if scope.body.is_function or not functions.can_nest(scope):
        return dataflow.multiple_outputs(scope)
    predicate = functions.selector(scope, BOOL)
    captured = _captures(scope)
    ordered = any(value.type == MUTABLE for value in captured)
    gate = _switch(scope, predicate, predicate, ordered=ordered)
    switches = [_switch(scope, value, predicate) for value in captured]
    types = [MATRIX, *scope.rng.choices([MATRIX, INT], k=scope.rng.randint(0, 1))]

    sides = []
    for port in (0, 1):
        inner = _inner_scope(scope)
        _start(inner, inner.op("Identity", gate[port], bare=True), ordered)
        inner.offer([switch[port] for switch in switches])
        inner.fill()
        results = inner.results(types)
        if ordered:
            results[0] = inner.op("Identity", results[0], ordered=True)
        sides.append(results)

    merges = [_merge(scope, list(pair)) for pair in zip(*sides, strict=True)]
    if ordered:
        scope.chain.append(merges[0][0].node)
    return [value for value, _ in merges] + [index for _, index in merges if scope.chance(0.3)]


def while_loop(scope):
    if scope.body.is_function or not functions.can_nest(scope):
        return dataflow.duplicates(scope)
    frame = scope.body.unique("loop")
    captured = _captures(scope)
    ordered = any(value.type == MUTABLE for value in captured)

    def enter(value, **options):
        return scope.op("Enter", value, frame_name=frame, bare=True, **options)

    initial = [scope.const(np.int32(0)), scope.pick(MATRIX), scope.pick(INT)]
    entered = [enter(initial[0], ordered=ordered), *map(enter, initial[1:])]
    limit = enter(functions.trip_count(scope), is_constant=True)
    invariants = [enter(value, is_constant=True) for value in captured]

    inner = _inner_scope(scope)
    merges = [_merge(inner, [value, value])[0] for value in entered]
    more = inner.op("Less", merges[0], limit, type=BOOL, bare=True)
    more = inner.op("LoopCond", more, bare=True)
    switches = [_switch(inner, value, more) for value in merges]
    exits = [inner.op("Exit", done, bare=True) for done, _ in switches]
    counter, *state = [inner.op("Identity", going, bare=True) for _, going in switches]

    _start(inner, counter, ordered)
    inner.invariants.update(invariants)
    inner.offer([counter, *state, *invariants])
    inner.fill()
    following = functions.next_state(inner, state)
    following.insert(0, inner.op("AddV2", counter, inner.const(np.int32(1)), ordered=ordered))
    for merge, value in zip(merges, following, strict=True):
        back_edge = inner.op("NextIteration", value, bare=True)
        scope.body.nodes[merge.node].input[1] = back_edge.edge
    if ordered:
        scope.chain.append(exits[0].node)
    return exits


def _captures(scope):
    handles = [t for t in (MUTABLE, READ_ONLY) if scope.offered(t) and scope.chance(0.5)]
    return [scope.pick(type_) for type_ in [MATRIX, INT, *handles]]


def _inner_scope(scope):
    return Scope(scope.program, scope.body, depth=scope.depth + 1)


def _start(inner, pivot, ordered):
    inner.pivot = pivot.node
    if ordered:
        inner.chain.append(pivot.node)


def _switch(scope, value, predicate, **options):
    return scope.ops("Switch", value, predicate, types=[value.type] * 2, bare=True, **options)


def _merge(scope, values):
    return scope.ops("Merge", values, types=[values[0].type, INT], bare=True)
