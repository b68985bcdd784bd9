import pytest

import graphrewrite as gr
from graphrewrite.runtime.stablehlo.artifacts import newest_versions
from tests.support.loaders import run_graph
from tests.support.stablehlo import Program, array

pytestmark = pytest.mark.skipif(newest_versions()[1] < 10, reason="needs TensorFlow 2.20")


def exported(build):
    p = Program()
    p.returns(build(p, p.argument([[1, 2], [3, 4]], "f32")))
    graph_def, fetches, _ = p.graph(version=10, use_shardy_partitioner=True)
    return graph_def, fetches


def composite(p, x):
    p.functions.append(
        f"""func.func private @my.tanh(%x: {x.type}) -> {x.type} {{
          %y = stablehlo.tanh %x : {x.type}
          return %y : {x.type}
        }}"""
    )
    attrs = 'name = "my.op", composite_attributes = {k = 1}, decomposition = @my.tanh'
    return p.op("composite", [x], attrs=attrs)


def test_both_versions_are_lowered_and_the_newer_attribute_goes():
    graph_def, fetches = exported(composite)
    model = gr.from_proto(graph_def, outputs=fetches)
    gr.run(model, "downgrade_xla_modules(tensorflow='2.16.2')")
    feeds = {"Placeholder:0": [[1, 2], [3, 4]]}
    before, after = (run_graph(each, fetches[0], feeds) for each in (graph_def, model.to_proto()))
    assert (before == after).all()
    (program,) = gr.check(model).xla_programs
    assert (program.version, program.stablehlo_version, program.ops) == (9, "0.17.0", {"tanh": 1})
    assert "use_shardy_partitioner" not in model.to_proto().node[-1].attr


def test_nothing_is_raised_to_a_newer_version():
    graph_def, fetches = exported(lambda p, x: p.op("tanh", [x]))
    model = gr.from_proto(graph_def, outputs=fetches)
    assert not gr.run(model, "downgrade_xla_modules(tensorflow='2.21')").passes[0].changed


def test_an_op_that_the_release_lacks_is_named():
    def gather(p, x):
        attrs = f"""slice_sizes = {array([1, 1])}, dimension_numbers = #stablehlo.gather<
            collapsed_slice_dims = [1], operand_batching_dims = [0], start_index_map = [1],
            start_indices_batching_dims = [0], index_vector_dim = 1>"""
        return p.op("gather", [x, p.argument([0, 1], "i32")], [2], "f32", attrs)

    graph_def, fetches = exported(gather)
    with pytest.raises(
        gr.Error, match=r"TensorFlow 2\.16: StableHLO 0\.17\.0 cannot express its gather"
    ):
        gr.rewrite(graph_def, "downgrade_xla_modules(tensorflow='2.16')", outputs=fetches)


def test_an_unknown_release_is_refused():
    with pytest.raises(gr.UsageError, match=r"one of 2\.15, 2\.16"):
        gr.passes.DowngradeXlaModules(tensorflow="2.9")
