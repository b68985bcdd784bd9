import numpy as np
import pytest

import graphrewrite as gr
from tests.support import saving_ways as ways
from tests.support.loaders import LOADERS, run_saved_model

CALLS = [("serving_default", {"x": ways.X})]


def answers(path, loaders=LOADERS):
    return [next(iter(run_saved_model(path, CALLS, name)[0].values())) for name in loaders]


@pytest.mark.filterwarnings("ignore:The input has a fault")
@pytest.mark.parametrize("passes", ["repair_variables", "serve"])
@pytest.mark.parametrize("way", [ways.module, ways.without_saver, ways.tf1_builder])
def test_assigned_values_reach_every_loader_and_nothing_else(way, passes, tmp_path):
    way([ways.sharded], tmp_path, str(source := tmp_path / "in"))
    (before,) = answers(source, ["v2"])
    model = gr.load(source)
    copy = model.copy()

    for variable in model.variables.values():
        variable.assign(variable.numpy().astype("float64") * 2)
    gr.run(model, passes)
    gr.save(model, tmp_path / "out")
    gr.save(copy, tmp_path / "copy")

    for actual in answers(tmp_path / "out"):
        np.testing.assert_equal(actual, before * 2)
    np.testing.assert_equal(
        answers(tmp_path / "copy", ["v2"]) + answers(source, ["v2"]), [before] * 2
    )


def test_a_keras_3_model_lists_each_weight_once_and_keeps_its_shape(tmp_path):
    ways.keras_3_save([ways.static_table], tmp_path, str(tmp_path / "in"))
    bias, kernel = gr.load(tmp_path / "in").variables.values()

    assert kernel.name.endswith("/kernel") and (kernel.dtype, kernel.shape) == (
        gr.DType.FLOAT32,
        (4, 3),
    )
    with pytest.raises(gr.EditError, match=r"is float32\[3\], and not float32\[2\]"):
        bias.assign([1, 2])
