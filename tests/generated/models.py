"""Valid, runnable, deterministic models.

A short `Recipe` is drawn at random, and `build` turns it into protos. A recipe prints as
Python, so a failure can be rebuilt from its report.
"""

import dataclasses

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.generated import (
    dataflow,
    exports,
    functions,
    layered,
    layers,
    saved_models,
    special_ops,
    tf1_control_flow,
)
from tests.generated.saved_models import Signature, Variable, tensor_name
from tests.generated.scopes import (
    BOOL,
    INT,
    MATRIX,
    MUTABLE,
    READ_ONLY,
    ROWS,
    Body,
    Program,
    Scope,
    sample,
)

# Each table gives relative frequencies, simplest first, which is where shrinking leads.
STATEMENTS = {
    dataflow.arithmetic: 3,
    dataflow.logic: 2,
    dataflow.text: 1,
    dataflow.constant_expression: 1,
    dataflow.shared_constant: 1,
    dataflow.identities: 2,
    dataflow.duplicates: 1,
    dataflow.distinct_random_numbers: 1,
    dataflow.multiple_outputs: 2,
    dataflow.shape_arithmetic: 1,
    dataflow.normalized_layer: 1,
    dataflow.placeholder_with_default: 1,
    dataflow.read_variable: 2,
    dataflow.update_variable: 4,
    dataflow.update_ref_variable: 1,
    dataflow.relay_order: 2,
    functions.call: 4,
    functions.xla_call: 3,
    functions.if_: 5,
    functions.case: 2,
    functions.device_case: 2,
    functions.while_: 2,
    tf1_control_flow.cond: 2,
    tf1_control_flow.while_loop: 1,
}
SPECIAL_STATEMENTS = {  # Only with the trait "special_ops".
    special_ops.uncommon_op: 5,
    special_ops.grouped_convolution: 4,
    special_ops.large_table: 6,
    special_ops.debug_op: 4,
    special_ops.assertion: 4,
    special_ops.implementations: 5,
}
LAYOUTS = {"graph_def": 56, "tf1_saved_model": 6, "tf2_saved_model": 6, "export": 2}
LAYOUTS |= {"layers_graph_def": 19, "layers_tf1": 9, "layers_tf2": 12}
TRAITS = {  # How many models in ten have each.
    "shuffled": 8,
    "devices": 6,
    "assigned_devices": 3,
    "impossible_devices": 2,  # An absent GPU, or another device than that of a node's variable.
    "colocation": 3,
    "control_edges": 5,
    "annotations": 5,  # Recorded shapes and other positional attrs.
    "lowering": 5,  # TensorFlow turns If, Case and While into Switch and Merge as it loads them.
    "inlining": 6,  # TensorFlow inlines calls, and then drops effects that nothing waits for.
    "inner_feeds": 3,
    "undeclared": 2,  # A GraphDef whose inputs and outputs the rewriter has to work out.
    "grappler": 1,  # It is also run with TensorFlow's optimizers on.
    "xla": 1,
    "special_ops": 4,
    "order_by_data": 3,  # Some effects are put in order by a data edge alone, as is usual in TF1.
}
EXPORT_TRAITS = {  # In place of the others, for the layout "export".
    "any_length": 5,
    "batch_of_one": 2,
    "stateful": 3,
    "no_saver": 2,
    "no_signature": 1,
}

_INPUTS = {"flag": BOOL, "n": INT, "rows": ROWS, "x": MATRIX}
_VARIABLES = {"state": MUTABLE, "total": MUTABLE, "weights": READ_ONLY}
_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    steps: tuple  # The statements of the main graph, each a name and a seed.
    layout: str = "graph_def"
    traits: tuple = ()
    depth: int = 2  # How deeply bodies nest.
    body_size: int = 4  # The most statements in one.
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class GeneratedGraph:
    recipe: Recipe
    graph_def: tf.compat.v1.GraphDef
    interface: dict  # `inputs` and `outputs`, unless they are undeclared.
    calls: list  # Each a list of fetches and a dict of feeds.


@dataclasses.dataclass(frozen=True)
class GeneratedSavedModel:
    recipe: Recipe
    proto: object
    checkpoint: dict
    calls: list  # Each a signature key and a dict of inputs.

    @property
    def graph_def(self):
        return self.proto.meta_graphs[0].graph_def


def _weighted(table):
    return [item for item, weight in table.items() for _ in range(weight)]


def _statements(traits):
    return _weighted(STATEMENTS | (SPECIAL_STATEMENTS if "special_ops" in traits else {}))


def recipes(layouts=LAYOUTS):
    """A strategy, for Hypothesis to draw from and shrink."""
    return st.builds(draw_recipe, st.randoms(use_true_random=False), st.just(layouts))


def draw_recipe(rng, layouts=LAYOUTS, always=()):
    """`always` lists traits that the model must have."""
    layout = rng.choice(_weighted(layouts))
    shares = layered.TRAITS if layout in layered.LAYOUTS else TRAITS
    shares = EXPORT_TRAITS if layout == "export" else shares
    traits = [t for t, share in shares.items() if rng.randrange(10) >= 10 - share or t in always]
    if layout in layered.LAYOUTS:
        statements, most = _weighted(layered.LAYERS), 6
    elif layout == "export":
        statements, most = _weighted(layers.STATEMENTS), 3
    else:
        statements, most = _statements(traits), 8
    names = [statement.__name__ for statement in statements]
    steps = []
    while not steps or (len(steps) < most and rng.randrange(6)):
        steps.append((rng.choice(names), rng.randrange(2**16)))
    if "xla" in traits:  # It is rare, because compiling is slow, so make it count.
        steps.append(("xla_call", 0))
    return Recipe(
        steps=tuple(steps),
        layout=layout,
        traits=tuple(traits),
        depth=rng.choice([1, 2, 2, 3]),
        body_size=rng.choice([1, 2, 3, 4]),
        seed=rng.randrange(2**16),
    )


def build(recipe):
    if recipe.layout == "export":
        return exports.build(recipe)
    if recipe.layout in layered.LAYOUTS:
        return layered.build(recipe)
    program = Program(recipe, _statements(recipe.traits))
    top = Scope(program, Body(is_function=False))
    inputs = {
        name: top.op("Placeholder", type=t, name=name, dtype=t.dtype, shape=t.shape, bare=True)
        for name, t in _INPUTS.items()
    }
    device = program.cpu(program.variables_cpu) if program.has("devices", 0.5) else ""
    if program.has("xla"):  # Compiled code reaches variables only on its own device.
        device = program.cpu(program.variables_cpu)
    variables = [_add_variable(top, name, type_, device) for name, type_ in _VARIABLES.items()]
    top.offer([*inputs.values(), *(variable.handle for variable in variables)])
    top.feedable.clear()
    top.anchors += [value.node for value in top.values]
    builders = {
        "graph_def": _graph,
        "tf1_saved_model": _tf1_saved_model,
        "tf2_saved_model": _tf2_saved_model,
    }
    return builders[recipe.layout](top, inputs, variables)


def _add_variable(top, name, type_, device):
    options = {"dtype": tf.float32, "shape": MATRIX.shape, "shared_name": name, "device": device}
    handle = top.op("VarHandleOp", type=type_, name=name, bare=True, **options)
    initial = top.any_const(MATRIX, bare=True)
    top.ops("AssignVariableOp", handle, initial, types=[], name=f"{name}/Assign", bare=True)
    snapshot = top.op("ReadVariableOp", handle, type=MATRIX, dtype=tf.float32, bare=True)
    return Variable(handle, sample(top.rng, MATRIX), f"{name}/Assign", snapshot)


def _main(scope):
    """Adds the recipe's statements. Returns the outputs, of which "done" awaits all effects."""
    statements = {statement.__name__: statement for statement in STATEMENTS | SPECIAL_STATEMENTS}
    for name, seed in scope.program.recipe.steps:
        scope.run(statements[name], f"{scope.program.recipe.seed} {seed}")
    outputs = {"y": scope.op("Identity", scope.results([MATRIX])[0])}
    if scope.feedable and scope.chance(0.5):
        outputs["inner"] = scope.feedable.pop(scope.rng.randrange(len(scope.feedable)))
    outputs["done"] = scope.const(np.int32(0), name="done", ordered=True, bare=True)
    return dict(sorted(outputs.items()))


def _optional_inputs(top, outputs, inner):
    """PlaceholderWithDefault nodes and some of the `inner` tensors, to be fed, by key."""
    values = [value for value in top.defaults if top.chance(0.7)]
    if top.program.has("inner_feeds") and not top.program.has("undeclared"):
        # TensorFlow ignores what is fed for the output of a node that it lowers.
        lowered = {name for name, node in top.body.nodes.items() if _is_lowered(node)}
        inner = [value for value in inner if value.node not in lowered]
        values += top.rng.sample(inner, min(2, len(inner)))
    values = [value for value in dict.fromkeys(values) if value not in outputs.values()]
    return {f"fed_{position}": value for position, value in enumerate(values)}


def _is_lowered(node):
    return "_lower_using_switch_merge" in node.attr and node.attr["_lower_using_switch_merge"].b


def _feeds(rng, inputs, round_):
    feeds = {key: sample(rng, value.type) for key, value in inputs.items()}
    return feeds | {"flag": np.array(round_ % 2 == 0)}


def graph_def_of(top):
    program = top.program
    graph_def = tf.compat.v1.GraphDef(node=program.arranged([*top.body.nodes.values()]))
    graph_def.library.function.extend(program.arranged([f.proto for f in program.functions]))
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    return graph_def


def _graph(top, inputs, variables):
    ref = top.op("VariableV2", type=MATRIX, name="ref", dtype=tf.float32, shape=(2, 2), bare=True)
    assign = top.op("Assign", ref, top.any_const(MATRIX, bare=True), bare=True)
    initializers = [assign.node, *(variable.initializer for variable in variables)]
    top.ops("NoOp", types=[], name="init", after=initializers, bare=True)
    snapshots = [top.op("Neg", v, bare=True) for v in [ref, *(v.snapshot for v in variables)]]

    outputs = _main(top)
    if top.program.has("undeclared"):
        outputs.pop("inner", None)  # Only nodes without consumers count as outputs.
    optional = _optional_inputs(top, outputs, top.feedable)
    fetches, state = [*map(tensor_name, outputs.values())], [*map(tensor_name, snapshots)]
    calls = [(["init"], {})]
    for round_ in range(_ROUNDS):
        fed = inputs | optional if round_ else inputs
        feeds = _feeds(top.rng, fed, round_)
        calls += [(fetches, {tensor_name(fed[key]): feeds[key] for key in fed}), (state, {})]

    interface = {
        "inputs": [tensor_name(value) for value in (inputs | optional).values()],
        "outputs": ["init", *fetches, *state],
    }
    declared = not top.program.has("undeclared")
    return GeneratedGraph(
        top.program.recipe, graph_def_of(top), interface if declared else {}, calls
    )


def _tf1_saved_model(top, inputs, variables):
    outputs = _main(top)
    # `tf.saved_model.load` cannot feed one of a node's several outputs.
    inner = [v for v in top.feedable if top.body.nodes[v.node].op in ("Const", "Identity")]
    main = Signature(inputs | _optional_inputs(top, outputs, inner), outputs)
    state = Signature({}, {variable.name: variable.snapshot for variable in variables})
    return _saved_model(top, {"main": main, "state": state}, variables)


def _tf2_saved_model(top, inputs, variables):
    handles = [variable.handle for variable in variables]

    def signature(key, inputs, compute):
        operands = [*inputs.values(), *handles]
        scope, arguments = functions.open_function(top, [value.type for value in operands])
        scope.depth = 0
        results = compute(scope)
        function = functions.close_function(scope, arguments, [*results.values()], key)
        top.chain.clear()
        outputs = functions.partitioned_call(top, function, operands, bare=True)
        return Signature(inputs, dict(zip(results, outputs, strict=True)), function.attr.name)

    def read_all(scope):
        options = {"type": MATRIX, "dtype": tf.float32}
        reads = [scope.op("ReadVariableOp", handle, **options) for handle in scope.values]
        return dict(zip(_VARIABLES, reads, strict=True))

    signatures = {
        "main": signature("main", inputs, _main),
        "state": signature("state", {}, read_all),
    }
    return _saved_model(top, signatures, variables)


def _saved_model(top, signatures, variables):
    saver_def = saved_models.add_saver(top, variables)
    proto, checkpoint = saved_models.saved_model(
        graph_def_of(top), saver_def, signatures, variables
    )
    calls = []
    for round_ in range(_ROUNDS):
        calls += [("main", _feeds(top.rng, signatures["main"].inputs, round_)), ("state", {})]
    return GeneratedSavedModel(top.program.recipe, proto, checkpoint, calls)
