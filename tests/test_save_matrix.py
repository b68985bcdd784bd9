"""Ways to save, by kinds of state, by presets, by loaders.

A model holds every kind of state at once. With GRAPHREWRITE_FULL_MATRIX=1 each kind runs alone too.
"""

import os
import shutil

import pytest

import graphrewrite as gr
from tests.support import saving_ways
from tests.support.loaders import LOADERS, assert_same_values, run_saved_model
from tests.support.versions import HAS_KERAS_3

CALLS = [("serving_default", {"x": saving_ways.X})] * 2
CASES = {way.__name__: (way, states) for way, states in saving_ways.WAYS.items()}
if os.environ.get("GRAPHREWRITE_FULL_MATRIX"):
    CASES |= {
        f"{name}-{s.__name__}": (way, [s]) for name, (way, all_) in CASES.items() for s in all_
    }

pytestmark = pytest.mark.filterwarnings("ignore:The input has a fault")


def errors(path):
    return [problem for problem in gr.load(path).check() if problem.severity == "error"]


def rewritten(source, passes, target):
    model = gr.load(source, outputs=["y"] * (source.suffix == ".meta"))
    gr.run(model, passes)
    gr.save(model, target, format="saved_model")
    return target


@pytest.mark.parametrize("case", CASES)
def test_exit_0_means_that_the_model_works(case, tmp_path):
    if case.startswith("keras_3") and not HAS_KERAS_3:
        pytest.skip("needs Keras 3")
    way, states = CASES[case]
    (folder := tmp_path / "sources").mkdir()
    way(states, folder, str(source := folder / "model"))
    if way is saving_ways.tf1_checkpoint:
        source = source.with_suffix(".meta")
        reference = rewritten(source, "", tmp_path / "reference")
    else:
        reference = source
    expected = run_saved_model(reference, CALLS, "v2")
    is_sound = not errors(reference)
    loaders = {"prepare": LOADERS if is_sound else ["v2"]}
    loaders |= dict.fromkeys(["repair_variables", "serve", "portable"], LOADERS)
    results = {passes: rewritten(source, passes, tmp_path / passes) for passes in loaders}
    if way is not saving_ways.tf1_checkpoint:  # A MetaGraph names its files where they lie.
        shutil.rmtree(folder)
    for passes, result in results.items():
        assert passes == "prepare" or not errors(result)
        for loader in loaders[passes]:
            actual = run_saved_model(result, CALLS, loader)
            assert_same_values(expected, actual, rtol=1e-5, atol=1e-5, where=f"{passes}, {loader}")

    if not way.__name__.startswith("tf1"):
        saving_ways.save_again(results["serve"], again := tmp_path / "again")
        for loader in LOADERS:
            assert_same_values(
                expected, run_saved_model(again, CALLS, loader), rtol=1e-5, atol=1e-5
            )
