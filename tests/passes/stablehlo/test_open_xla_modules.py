import sys

import numpy as np
import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.api._tune_choices import Plan, variations
from graphrewrite.testing import assert_pass_contract
from tests.support.folding import computing_ops
from tests.support.loaders import assert_same_results, run_graph, run_saved_model
from tests.support.stablehlo import Free, Program, array, call_module, opened, serialized
from tests.support.verifying import worker  # noqa: F401

pytest.importorskip("jaxlib")

# As Keras on JAX exports a dense layer, a batch norm and a softmax, with a free batch.
NETWORK = """
module attributes {jax.uses_shape_polymorphism = true} {
  func.func @main(%w: tensor<4x3xf32>, %scale: tensor<3xf32>, %x: tensor<?x4xf32>)
      -> (tensor<?x3xf32>, tensor<3xf32>) {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x4xf32>) -> tensor<i32>
    %ok = stablehlo.compare GE, %b, %one, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%ok, %b)
      {api_version = 2 : i32, error_message = "b is {0}", has_side_effect = true}
      : (tensor<i1>, tensor<i32>) -> ()
    %y = call @layers(%b, %w, %scale, %x)
      : (tensor<i32>, tensor<4x3xf32>, tensor<3xf32>, tensor<?x4xf32>) -> tensor<?x3xf32>
    return %y, %scale : tensor<?x3xf32>, tensor<3xf32>
  }
  func.func private @layers(%b: tensor<i32> {jax.global_constant = "b"}, %w: tensor<4x3xf32>,
      %scale: tensor<3xf32>, %x: tensor<?x4xf32>) -> tensor<?x3xf32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %least = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %width = stablehlo.constant dense<3> : tensor<1xi32>
    %rows = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
    %shape = stablehlo.concatenate %rows, %width, dim = 0
      : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<?x4xf32>, tensor<4x3xf32>) -> tensor<?x3xf32> loc("jit(f)/Dense_0/dot_general")
    %1 = stablehlo.dynamic_broadcast_in_dim %scale, %shape, dims = [1]
      : (tensor<3xf32>, tensor<2xi32>) -> tensor<?x3xf32>
    %2 = stablehlo.multiply %0, %1 : tensor<?x3xf32>
    %3 = stablehlo.dynamic_broadcast_in_dim %zero, %shape, dims = []
      : (tensor<f32>, tensor<2xi32>) -> tensor<?x3xf32>
    %4 = stablehlo.maximum %2, %3 : tensor<?x3xf32>
    %5 = stablehlo.reduce(%4 init: %least) applies stablehlo.maximum across dimensions = [1]
      : (tensor<?x3xf32>, tensor<f32>) -> tensor<?xf32>
    %6 = stablehlo.dynamic_broadcast_in_dim %5, %shape, dims = [0]
      : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x3xf32>
    %7 = stablehlo.subtract %4, %6 : tensor<?x3xf32>
    %8 = stablehlo.exponential %7 : tensor<?x3xf32>
    %9 = stablehlo.reduce(%8 init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<?x3xf32>, tensor<f32>) -> tensor<?xf32>
    %10 = stablehlo.dynamic_broadcast_in_dim %9, %shape, dims = [0]
      : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x3xf32>
    %11 = stablehlo.divide %8, %10 : tensor<?x3xf32>
    return %11 : tensor<?x3xf32>
  }
}"""
RANDOM = np.random.default_rng(0)
WEIGHTS = [RANDOM.normal(size=shape).astype("f") for shape in ([4, 3], [3])]
CALLS = [("serving_default", {"x": RANDOM.normal(size=[rows, 4])}) for rows in (1, 5)]


def export(folder, *, between=lambda scale: None, **attrs):
    module = tf.Module()
    module.w, module.scale = map(tf.Variable, WEIGHTS)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")], autograph=False)
    def serve(x):
        results = [([None, 3], tf.float32), ([3], tf.float32)]
        y, scale = call_module(NETWORK, [module.w, module.scale, x], results, **attrs)
        between(module.scale)
        module.scale.assign(scale)
        return {"y": y}

    tf.saved_model.save(module, folder, signatures=serve)
    return folder


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return export(tmp_path_factory.mktemp("jax") / "network")


def needed_ops(model):
    return gr.inspect(model).to_dict()["needed_ops"].keys() - {"Const", "Identity", "Placeholder"}


def test_an_export_becomes_layers_in_every_loader(network, tmp_path):
    model = assert_pass_contract(network, "open_xla_modules")
    assert not {"Shape", "BroadcastTo", "Assert", "AssignVariableOp"} & needed_ops(model)
    assert any("XlaCallModule/Dense_0/MatMul" in graph for graph in model.graphs)
    gr.save(model, tmp_path / "opened")
    gr.run(model, "serve")
    assert needed_ops(model) == {"MatMul", "Relu", "Softmax"}
    gr.save(model, tmp_path / "served")
    for name in ("opened", "served"):
        assert_same_results(network, tmp_path / name, CALLS, atol=1e-6)


def test_a_program_for_another_platform_runs_here(network, tmp_path):
    model = gr.load(export(tmp_path / "cuda", platforms=["CUDA"]))
    (obstacle,) = gr.check(model, target="cpu").obstacles
    assert "only on CUDA" in obstacle.message and not gr.check(network, target="cpu").obstacles
    gr.run(model, obstacle.fix)
    assert gr.check(model, target="cpu")
    gr.save(model, tmp_path / "opened")
    expected, actual = (run_saved_model(each, CALLS) for each in (network, tmp_path / "opened"))
    np.testing.assert_allclose(actual[1]["y"], expected[1]["y"], atol=1e-6)


def test_an_assignment_that_undoes_another_stays(tmp_path):
    model = gr.load(export(tmp_path / "in", between=lambda scale: scale.assign_add([1.0] * 3)))
    gr.run(model, "open_xla_modules")
    gr.save(model, tmp_path / "out")
    assert_same_results(tmp_path / "in", tmp_path / "out", CALLS, loaders=["v2"], atol=1e-6)


def test_inspect_and_check_show_the_program_and_other_passes_name_this_one(network):
    for result in (gr.inspect(network), gr.check(network)):
        (program,) = result.to_dict()["xla_programs"]
        assert (program["platforms"], program["version"]) == (["CPU"], 9)
        assert program["ops"]["reduce"] == 2 and program["ops"]["custom_call @shape_assertion"] == 1
        assert "for CPU; version 9, StableHLO 1.7.0" in str(result)
        assert "dynamic_broadcast_in_dim 4" in str(result)
    assert "--passes=open_xla_modules,serve" in str(gr.inspect(network))
    assert "open_xla_modules" in str(gr.run(gr.load(network), "fuse_attention"))
    assert "open_xla_modules" not in str(gr.run(gr.load(network), "prepare"))


def test_portable_opens_modules_or_names_the_extra(network, monkeypatch):
    model = gr.load(network)
    gr.run(model, "portable")
    assert needed_ops(model) == {"MatMul", "Mul", "Relu", "Softmax"}
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    model = gr.load(network)
    assert "graphrewrite[jax]" in str(gr.run(model, "portable"))
    assert "XlaCallModule" in needed_ops(model)


def test_tune_tries_both_forms(network):
    first, closed = Plan(opens_modules=True), Plan()
    options = {"allow_xla": False, "has_modules": True}
    assert next(variations(None, {}, **options)) == first
    reports = {plan: gr.run(gr.load(network), plan.steps()) for plan in (first, closed)}
    assert reports[first].passes[0].counts["modules"] == 1
    assert next(variations(first, reports, **options)) == closed


def test_the_branch_for_the_cpu_is_taken_among_several_platforms():
    text = """func.func @main(%platform: tensor<i32>) -> tensor<i32> {
      return %platform : tensor<i32>
    }"""
    with tf.Graph().as_default() as graph:
        (y,) = call_module(text, [], [([], tf.int32)], platforms=["TPU", "CPU", "CUDA"])
    for graph_def in (graph.as_graph_def(), opened(graph.as_graph_def(), [y.name]).to_proto()):
        assert run_graph(graph_def, y.name) == 1


def test_what_jax_assumed_of_the_shapes_is_still_checked():
    p = Program()
    x, y = (p.argument(np.ones(3), "f32", [Free(3)]) for _ in range(2))
    attrs = 'call_target_name = "shape_assertion", error_message = "unequal"'
    attrs += ", has_side_effect = true"
    p.ops("custom_call", [p.compare("EQ", p.size(y, 0), p.size(x, 0))], [], attrs)
    p.returns(p.op("add", [x, y]))
    _, fetches, feeds = p.graph()
    with pytest.raises(tf.errors.InvalidArgumentError, match="unequal"):
        run_graph(p.check().to_proto(), fetches, feeds | {"Placeholder:0": [1.0]})


def test_an_input_of_another_shape_than_the_program_takes_is_refused():
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = stablehlo.negate %x : tensor<2xf32>
      return %y : tensor<2xf32>
    }"""
    with tf.Graph().as_default() as graph:
        (y,) = call_module(text, [tf.compat.v1.placeholder(tf.float32, name="x")], [([2], "float")])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        run_graph(opened(graph.as_graph_def(), [y.name]).to_proto(), y.name, {"x:0": [1.0] * 3})


def foreign_call(p, x):
    return p.op("custom_call", [x], attrs='call_target_name = "lapack_spotrf_ffi"')


def top_k_without_k(p, x):
    types = [(x.shape, "f32"), (x.shape, "i32")]
    return p.ops("custom_call", [x], types, 'call_target_name = "mhlo.topk"')[0]


def sort_by_difference(p, x):
    def comparator(a, b):
        return p.compare("LT", p.op("subtract", [a, b]), p.constant(1, "f32"))

    return p.op("sort", [x], regions=[p.scalar_function(["f32"] * 2, comparator)])


def eight_bit_floats(p, x):
    return p.op("convert", [p.op("convert", [x], None, "f8E5M2")], None, "f32")


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (foreign_call, "@lapack_spotrf_ffi"),
        (top_k_without_k, "@mhlo.topk"),
        (sort_by_difference, "sort"),
        (eight_bit_floats, "f8E5M2"),
    ],
)
def test_an_op_without_a_translation_is_named_and_leaves_nothing_behind(build, named):
    p = Program()
    x = p.argument([1, 2], "f32")
    regions = [p.region([], lambda name=name: p.op(name, [x])) for name in ("abs", "negate")]
    p.returns(build(p, p.op("if", [p.argument(True, "i1")], x.shape, "f32", regions=regions)))
    graph_def, fetches, _ = p.graph()
    model = gr.from_proto(graph_def, outputs=fetches)
    (entry,) = gr.run(model, "open_xla_modules").passes
    assert named in entry.skips[0].reason and "stays closed" in entry.warnings[0]
    assert model.to_proto().node == graph_def.node and not model.functions


@pytest.mark.parametrize("damage", [lambda b: b[:40], lambda b: b"", lambda b: b[:60] + b[90:]])
def test_a_damaged_program_is_reported(damage):
    with tf.Graph().as_default() as graph:
        (y,) = call_module(damage(serialized(NETWORK)), [], [([], tf.float32)])
    model = gr.from_proto(graph.as_graph_def(), outputs=[y.name])
    (entry,) = gr.run(model, "open_xla_modules").passes
    assert entry.skips and not entry.changed
    assert "cannot read its program" in gr.check(model, target="cpu").obstacles[0].message


def test_layouts_cost_one_transpose_at_each_end():
    p = Program()
    x = p.argument(p.values([2, 3, 5, 5], "f32"), "f32")
    attrs = (
        "dimension_numbers = #stablehlo.conv<[b, f, 0, 1]x[0, 1, i, o]->[b, f, 0, 1]>, "
        "feature_group_count = 1 : i64, batch_group_count = 1 : i64"
    )
    for size in (4, 3):
        w, bias = (p.argument(p.values(shape, "f32"), "f32") for shape in ([2, 2, 3, 3], [3]))
        x = p.op("convolution", [x, w], [2, 3, size, size], attrs=attrs)
        x = p.op("add", [x, p.broadcast(bias, x.shape, [1])])
    p.returns(x)
    ops = computing_ops(p.check())
    assert ops == {"Conv2D": 2, "AddV2": 2, "Transpose": 2}


def test_a_max_pool_of_minus_infinity_keeps_it():
    p = Program()
    least = np.finfo(np.float32).min
    x = p.argument([-np.inf, -np.inf, least, least, 1], "f32")
    function = p.scalar_function(["f32"] * 2, lambda *xs: p.op("maximum", xs))
    operands, attrs = [x, p.constant(-np.inf, "f32")], f"window_dimensions = {array([2])}"
    p.returns(p.op("reduce_window", operands, [4], None, attrs, [function]))
    assert "MaxPool" in computing_ops(p.check())


@pytest.mark.parametrize("direction", ["LT", "GT"])
def test_portable_sorts_without_reading_bits(direction):
    p = Program()
    x = p.transpose(p.argument(p.values([6, 3], "f32") + 0.1, "f32"), [1, 0])
    function = p.scalar_function(["f32"] * 2, lambda *xs: p.compare(direction, *xs, "TOTALORDER"))
    p.returns(p.op("sort", [x], attrs="dimension = 1 : i64", regions=[function]))
    assert "Bitcast" not in computing_ops(p.check("portable"))


@pytest.mark.parametrize(("is_reversed", "is_masked"), [(False, False), (True, True)])
def test_a_scan_of_lstm_cells_becomes_one_kernel(is_reversed, is_masked):
    p, steps, batch, units = Program(), 5, 2, 3
    zero, state = p.constant(0, "i32"), p.argument(p.values([batch, units], "f32"), "f32")
    kernels = [[p.constant(p.values([units] * 2, "f32"), "f32") for _ in "xh"] for _ in "ifgo"]
    xs = p.argument(p.values([steps, batch, units], "f32"), "f32")
    initial = [zero, state, state, p.broadcast(p.constant(0, "f32"), xs.shape)]
    dot = "dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1], "
    dot += "rhs_contracting_dimensions = [0]>"

    def sigmoid(x):
        one = p.broadcast(p.constant(1, "f32"), x.shape)
        return p.op("divide", [one, p.op("add", [one, p.op("exponential", [p.op("negate", [x])])])])

    masks = p.argument(p.values([steps, batch], "i1"), "i1")

    def body(counter, *states):
        (h, c, ys), row = states, [1, batch, units]
        t = p.op("subtract", [p.constant(steps - 1, "i32"), counter]) if is_reversed else counter
        x = p.op("dynamic_slice", [xs, t, zero, zero], row, "f32", f"slice_sizes = {array(row)}")
        inputs = p.op("reshape", [x], h.shape), h
        i, f, g, o = (
            p.op(
                "add",
                [
                    p.op("dot_general", pair, h.shape, attrs=dot)
                    for pair in zip(inputs, own, strict=True)
                ],
            )
            for own in kernels
        )
        kept = p.op("multiply", [sigmoid(f), c])
        c = p.op("add", [kept, p.op("multiply", [sigmoid(i), p.op("tanh", [g])])])
        y = h = p.op("multiply", [sigmoid(o), p.op("tanh", [c])])
        if is_masked:
            sizes = f"slice_sizes = {array([1, batch])}"
            mask = p.op("dynamic_slice", [masks, t, zero], [1, batch], "i1", sizes)
            mask = p.broadcast(p.op("reshape", [mask], [batch]), h.shape, [0])
            y = p.op("select", [mask, h, p.broadcast(p.constant(0, "f32"), h.shape)])
            h, c = (p.op("select", [mask, *pair]) for pair in zip((h, c), states, strict=False))
        ys = p.op(
            "dynamic_update_slice",
            [ys, p.broadcast(y, row, [1, 2]), t, zero, zero],
            ys.shape,
            "f32",
        )
        return p.op("add", [counter, p.constant(1, "i32")]), h, c, ys

    types = [(x.shape, x.element) for x in initial]
    test = p.region(types, lambda t, *_: p.compare("LT", t, p.constant(steps, "i32")))
    p.returns(p.ops("while", initial, types, regions=[test, p.region(types, body)])[-1])
    ops = computing_ops(p.check("open_xla_modules,serve(device='CPU')"))
    assert ops["BlockLSTMV2"] == 1 and not {"StatelessWhile", "TensorListStack"} & ops.keys()
