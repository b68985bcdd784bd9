import dataclasses

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.execution.options import Options
from graphrewrite.passes.registry import resolve_pipeline
from graphrewrite.verification.bisect_passes import run_verified
from tests.support.verifying import graph, placeholder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Swap(gr.GraphPass):
    old: str
    new: str

    def run(self, graph, ctx):
        for node in graph.find(self.old):
            node.op = self.new


class SwapOnRequest(Swap):
    guarantee = "edit"


class Widen(gr.ModelPass):
    def run(self, model, ctx):
        model.inputs[0].node.attrs["shape"] = gr.Shape([None, None])


class WidenOnRequest(Widen):
    guarantee = "edit"


def verified(model, *passes):
    return run_verified(model, resolve_pipeline(passes), Options())[1]


@pytest.fixture
def model():
    return graph(lambda: tf.sin(placeholder()) + 1)


HARMLESS, UNDO = Swap(old="AddV2", new="Add"), Swap(old="Add", new="AddV2")


def test_right_passes_are_equal_and_edit_the_model(model):
    result = verified(model, HARMLESS)
    assert (result.outcome, result.first_pass) == ("equal", None)
    assert list(model.graph.find("Add"))


def test_a_wrong_pass_in_the_middle_is_named(model):
    result = verified(model, HARMLESS, Swap(old="Sin", new="Cos"), UNDO)
    assert (result.outcome, result.first_pass) == ("different", "swap(old='Sin', new='Cos')")


def test_an_edit_pass_may_change_the_interface(model):
    result = verified(model, WidenOnRequest())
    assert result
    assert result.notes[0] == "widen_on_request changed the interface, as asked"


def test_no_other_pass_may_change_the_interface(model):
    result = verified(model, Widen(), WidenOnRequest())
    assert (result.outcome, result.first_pass) == ("different", "widen")


def test_an_edit_pass_gives_no_cover_to_a_wrong_one(model):
    result = verified(model, WidenOnRequest(), Swap(old="Sin", new="Cos"))
    assert (result.outcome, result.first_pass) == ("different", "swap(old='Sin', new='Cos')")


def test_results_that_an_edit_pass_changes_are_explained(model):
    result = verified(model, SwapOnRequest(old="Sin", new="Cos"))
    assert result.outcome == "unverified"
    assert result.obstacles[0].startswith("swap_on_request is an edit pass")


def test_no_pass_is_blamed_for_a_random_model():
    result = verified(graph(lambda: tf.random.uniform([3]) + 1), HARMLESS)
    assert (result.outcome, result.first_pass) == ("unverified", None)


def by_device(device):
    x = placeholder()
    with tf.device(device):
        index = tf.raw_ops.DeviceIndex(device_names=["CPU", "TPU"])
    return tf.switch_case(index, [lambda: x, lambda: x * 2, lambda: x * 3])


@pytest.mark.parametrize("then", ["", ",fold_branches"])
@pytest.mark.parametrize(
    ("device", "option", "outcome"),
    [
        ("", "CPU", "equal"),
        ("", "TPU", "unverified"),
        ("/device:TPU:0", "CPU", "unverified"),
    ],
)
def test_a_device_index_folded_for_an_absent_device(device, option, outcome, then):
    result = verified(graph(by_device, device), f"fold_device_index(device={option!r}){then}")
    assert result.outcome == outcome
    assert result or "folded for TPU, which this host lacks" in result.obstacles[0]
