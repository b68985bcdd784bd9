"""Statements that use functions: calls, If, Case and While."""

import dataclasses

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2

from tests.generated import dataflow
from tests.generated.scopes import (
    BOOL,
    INT,
    MATRIX,
    MUTABLE,
    READ_ONLY,
    ROWS,
    TEXT,
    Body,
    Scope,
    Type,
    Value,
    shapes_attr,
)


@dataclasses.dataclass(frozen=True)
class Function:
    proto: function_pb2.FunctionDef
    parameters: list
    results: list
    depth: int
    compiled: bool
    callable_by_name: bool

    @property
    def attr(self):
        return tf.compat.v1.NameAttrList(name=self.proto.signature.name)


def open_function(outer, parameters, *, ignored=(), compiled=False):
    """A scope for a new function, and its arguments. Statements never read `ignored` positions."""
    body = Body(is_function=True)
    scope = Scope(outer.program, body, depth=outer.depth + 1, compiled=outer.compiled or compiled)
    names = [body.unique("arg") for _ in parameters]
    arguments = [Value(name, name, type_) for name, type_ in zip(names, parameters, strict=True)]
    scope.offer([value for k, value in enumerate(arguments) if k not in ignored])
    scope.anchors += [value.node for value in scope.values]
    return scope, arguments


def close_function(scope, arguments, results, stem):
    program = scope.program
    results_wait = not scope.chain or scope.chance(0.4)
    control_outputs = scope.chain[-1:] if scope.chance(0.6) else list(scope.chain)
    if results_wait and scope.chain:
        results = [scope.op("Identity", value, after=scope.chain[-1:]) for value in results]

    proto = function_pb2.FunctionDef(node_def=program.arranged([*scope.body.nodes.values()]))
    signature = proto.signature
    signature.name = f"{stem}_{len(program.functions)}"
    signature.is_stateful = scope.body.is_stateful
    for value in arguments:
        signature.input_arg.add(name=value.node, type=value.type.dtype.as_datatype_enum)
    for position, value in enumerate(results):
        signature.output_arg.add(name=f"out_{position}", type=value.type.dtype.as_datatype_enum)
        proto.ret[f"out_{position}"] = value.edge
    for position, node in enumerate(control_outputs):
        signature.control_output.append(f"effect_{position}")
        proto.control_ret[f"effect_{position}"] = node
    parameters = [value.type for value in arguments]
    if program.has("annotations", 0.7):
        proto.attr["_input_shapes"].CopyFrom(shapes_attr(parameters))
        for position, type_ in enumerate(parameters):
            if not type_.is_handle:
                proto.arg_attr[position].attr["_output_shapes"].CopyFrom(shapes_attr([type_]))
    types = [value.type for value in results]
    # A call by op name waits for results alone, and `tf.saved_model.load` loses the name of
    # a result that repeats another.
    by_name = results_wait and len(set(results)) == len(results)
    program.functions.append(
        Function(proto, parameters, types, scope.depth, scope.compiled, by_name)
    )
    return program.functions[-1]


def call(scope):
    if not can_nest(scope):
        return dataflow.arithmetic(scope)
    function = _shared_function(scope) or new_function(scope, *draw_signature(scope), "callee")
    operands = [scope.pick(type_) for type_ in function.parameters]
    if function.callable_by_name and scope.chance(0.35):
        options = {"ordered": bool(function.proto.control_ret), "after": _gate(scope)}
        return scope.ops(function.proto.signature, *operands, types=function.results, **options)
    if scope.chance(0.15):
        function.proto.attr["_noinline"].b = True
    marks = {"_XlaMustCompile": False} if scope.chance(0.15) else {}
    return partitioned_call(scope, function, operands, **marks)


def xla_call(scope):
    """What `tf.function(jit_compile=True)` writes, at times with the mark on the call alone."""
    if not (can_nest(scope) and scope.program.has("xla")):
        return call(scope)
    function = new_function(scope, *draw_signature(scope, compiled=True), "compiled", compiled=True)
    if scope.chance(0.8):
        function.proto.attr["_XlaMustCompile"].b = function.proto.attr["_noinline"].b = True
    operands = [scope.pick(type_) for type_ in function.parameters]
    has_handles = any(value.type.is_handle for value in operands)
    device = scope.program.cpu(scope.program.variables_cpu)
    placement = {"device": device, "bare": True} if has_handles else {}
    return partitioned_call(scope, function, operands, _XlaMustCompile=True, **placement)


def partitioned_call(scope, function, operands, **options):
    op = "StatefulPartitionedCall" if _is_stateful(scope, [function]) else "PartitionedCall"
    return scope.ops(
        op,
        operands,
        f=function.attr,
        Tout=[type_.dtype for type_ in function.results],
        **caller_options(scope, [function], operands) | options,
    )


def if_(scope):
    if not can_nest(scope):
        return dataflow.logic(scope)
    # Grappler gives up on a whole graph that has any other kind of predicate.
    if scope.chance(0.75) or scope.compiled or scope.program.has("grappler"):
        predicate = selector(scope, BOOL)
    else:
        types = [INT, TEXT, Type(tf.float32), Type(tf.bool, (1,)), Type(tf.int32, (0,))]
        predicate = selector(scope, scope.rng.choice(types))
    (then, otherwise), operands, options = _branches(scope, predicate, 2)
    if predicate.type != BOOL:
        del options["_lower_using_switch_merge"]  # Switch takes nothing but a bool.
    op = "If" if _is_stateful(scope, [then, otherwise]) else "StatelessIf"
    options |= {"then_branch": then.attr, "else_branch": otherwise.attr}
    return scope.ops(op, predicate, operands, **options)


def case(scope, index=None):
    if not can_nest(scope):
        return dataflow.logic(scope)
    index = index or selector(scope, INT)
    branches, operands, options = _branches(scope, index, scope.rng.randint(1, 3))
    op = "Case" if _is_stateful(scope, branches) else "StatelessCase"
    return scope.ops(op, index, operands, branches=[branch.attr for branch in branches], **options)


def device_case(scope):
    """A Case on a DeviceIndex. That is never on a GPU, since it must run where it is placed."""
    may_inherit_gpu = scope.body.is_function and scope.program.has("impossible_devices")
    if scope.compiled or may_inherit_gpu:
        return []
    names = scope.rng.sample(["CPU", "GPU", "TPU"], scope.rng.randint(1, 3))
    placement = {"device": scope.program.cpu(), "bare": True} if scope.chance(0.6) else {}
    index = scope.op("DeviceIndex", type=INT, device_names=names, **placement)
    return [index, *case(scope, index)]


def while_(scope):
    if not can_nest(scope):
        return dataflow.arithmetic(scope)
    carried, _ = draw_signature(scope)
    carried = [MATRIX, *carried]
    types = [INT, INT, *carried]  # The counter and its limit come first.

    inner, arguments = open_function(scope, types)
    more = inner.op("Less", *arguments[:2], type=BOOL)
    condition = close_function(inner, arguments, [more], "cond")

    inner, arguments = open_function(scope, types, ignored=[1])
    counter, limit, *state = arguments
    inner.fill()
    results = [inner.op("AddV2", counter, inner.const(np.int32(1))), limit]
    results += next_state(inner, state)
    body = close_function(inner, arguments, results, "body")

    operands = [scope.const(np.int32(0)), trip_count(scope), *map(scope.pick, carried)]
    outputs = scope.ops(
        "While" if _is_stateful(scope, [body]) else "StatelessWhile",
        operands,
        cond=condition.attr,
        body=body.attr,
        output_shapes=shapes_attr(types),
        _lower_using_switch_merge=scope.program.has("lowering", 0.7),
        **caller_options(scope, [body], operands),
    )
    return [value for value in outputs if not value.type.is_handle]


def next_state(scope, state):
    """What a loop hands to its next round. The first value, a matrix, always changes."""
    (total,) = scope.results([MATRIX])
    total = scope.op("Softsign", scope.op("Sub", total, state[0]))
    return [total] + [
        value if value.type.is_handle or scope.chance(0.6) else scope.pick(value.type)
        for value in state[1:]
    ]


def trip_count(scope):
    if scope.chance(0.5):
        return scope.const(np.int32(scope.rng.randint(0, 3)))
    return scope.op("FloorMod", scope.pick(INT), scope.const(np.int32(3)))


def selector(scope, type_):
    """A value to branch on: any at hand, a constant, or something that only looks like one."""
    if type_ in (BOOL, INT) and scope.chance(0.55):
        return scope.pick(type_)
    value = scope.any_const(type_, ordered=bool(scope.chain) and scope.chance(0.3))
    if scope.is_top and scope.chance(0.2):
        value = dataflow.with_default(scope, value)
    for _ in range(scope.rng.choice([0, 0, 1, 2])):
        scope.feedable.append(value)
        value = scope.op("Identity", value)
    scope.feedable.append(value)
    return value


def can_nest(scope):
    return scope.depth < scope.program.recipe.depth


def draw_signature(scope, *, compiled=False):
    data = [MATRIX, MATRIX, INT, BOOL] + ([] if compiled or scope.compiled else [TEXT])
    parameters = scope.rng.choices([*data, ROWS], k=scope.rng.randint(0, 3))
    parameters += [t for t in (MUTABLE, READ_ONLY) if scope.offered(t) and scope.chance(0.6)]
    results = [MATRIX, *scope.rng.choices(data, k=scope.rng.randint(0, 2))]
    scope.rng.shuffle(parameters)
    scope.rng.shuffle(results)
    return parameters, results


def new_function(scope, parameters, results, stem, **options):
    inner, arguments = open_function(scope, parameters, **options)
    inner.fill()
    return close_function(inner, arguments, inner.results(results), stem)


def _shared_function(scope):
    """At times, a function that something else uses already."""
    candidates = [
        function
        for function in scope.program.functions
        if MATRIX in function.results
        and not any(type_.is_handle for type_ in function.results)
        and all(scope.offered(type_) for type_ in function.parameters if type_.is_handle)
        and function.depth > scope.depth
        and function.compiled == scope.compiled
        and not function.proto.signature.name.startswith("body")
    ]
    return scope.rng.choice(candidates) if candidates and scope.chance(0.4) else None


def _branches(scope, chooser, count):
    """Branch functions, their operands and the node's options. Some operands serve one branch."""
    shared = _shared_function(scope)
    parameters, results = (shared.parameters, shared.results) if shared else draw_signature(scope)
    if not shared:
        parameters = parameters + [MATRIX] * scope.rng.randint(0, 2)
    shared_at = scope.rng.randrange(count)
    owners = {
        position: shared_at if shared else scope.rng.randrange(count)
        for position, type_ in enumerate(parameters)
        if not type_.is_handle and scope.chance(0.6)
    }
    branches = []
    for branch in range(count):
        if shared and (branch == shared_at or scope.chance(0.1)):
            branches.append(shared)
        else:
            ignored = [position for position, owner in owners.items() if owner != branch]
            branches.append(new_function(scope, parameters, results, "branch", ignored=ignored))
    operands = [
        _private_operand(scope, type_) if position in owners else scope.pick(type_)
        for position, type_ in enumerate(parameters)
    ]
    options = caller_options(scope, branches, [chooser, *operands])
    options["Tout"] = [type_.dtype for type_ in results]
    options["_lower_using_switch_merge"] = scope.program.has("lowering", 0.7)
    if scope.program.has("annotations", 0.7):
        options["output_shapes"] = shapes_attr(results)
    return branches, operands, options


def _private_operand(scope, type_):
    """A value that is computed for one reader, by any statement."""
    known = len(scope.values)
    if type_ == MATRIX:
        statements = [dataflow.arithmetic] * len(scope.program.statements)
        for _ in range(scope.rng.randint(1, 2)):
            statement = scope.rng.choice(statements + scope.program.statements)
            scope.offer(list(statement(scope)))
    elif type_ in (INT, BOOL):
        scope.offer(dataflow.logic(scope))
    made = [value for value in scope.values[known:] if value.type == type_]
    operand = made[-1] if made else scope.any_const(type_)
    if scope.chance(0.85):
        del scope.values[known:]
    return operand


def _is_stateful(scope, functions):
    return any(f.proto.signature.is_stateful for f in functions) or scope.chance(0.3)


def _gate(scope):
    """TensorFlow forgets that a call was dead as it inlines it, unless a control edge says so."""
    is_inlined = {"grappler", "inlining"}.intersection(scope.program.recipe.traits)
    return [scope.pivot] if scope.pivot and is_inlined else []


def caller_options(scope, functions, inputs):
    options = {
        "after": _gate(scope),
        "types": functions[0].results,
        "ordered": any(function.proto.control_ret for function in functions),
    }
    if scope.program.has("annotations", 0.7):
        read_only = [k for k, value in enumerate(inputs) if value.type == READ_ONLY]
        options["_read_only_resource_inputs"] = read_only
    return options
