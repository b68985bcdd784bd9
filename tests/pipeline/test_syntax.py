import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphrewrite as gr
from graphrewrite.ir.types.devices import parse_device
from graphrewrite.passes.registry import PassTable, resolve_pipeline
from graphrewrite.pipeline.syntax import format_pipeline

TABLE = PassTable()
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def test_printing_a_pipeline_gives_text_that_parses_back():
    steps = resolve_pipeline(" prepare(),\n fold_device_index(device='CPU'), fold_branches, # why")
    assert steps[1] == gr.passes.FoldDeviceIndex(device="CPU")
    assert format_pipeline(steps) == "prepare,fold_device_index(device='CPU'),fold_branches"
    assert resolve_pipeline(format_pipeline(steps)) == steps
    assert resolve_pipeline("") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fold_brnches", "Did you mean 'fold_branches'"),
        ("fold_device_index(devise='CPU')", "Did you mean 'device'"),
        ("fold_device_index(device=CPU)", "must be a Python literal"),
        ("fold_device_index('CPU')", "by name"),
        ("fold_device_index(device=3)", r"takes str \| None, not 3"),
        ("fold_device_index(device='a b')", "not a device type"),
        ("assign_const_devices(max_bytes=True)", "takes int"),
        ("fold_device_index(device=print('evaluated'))", "must be a Python literal"),
        ("prepare]+[prepare", "is a list of passes"),
        ("prepare(", "Cannot parse"),
        pytest.param("(" * 500, "Cannot parse", id="deep"),
    ],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(gr.UsageError, match=message):
        resolve_pipeline(text)


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@SEEDED
@given(st.data())
def test_any_call_is_refused_or_prints_back(data):
    name = data.draw(st.sampled_from(sorted(TABLE)))
    option = data.draw(st.sampled_from([*TABLE[name].__dataclass_fields__, "other"]))
    text = f"{name}({option}={data.draw(LITERALS)!r})" + data.draw(
        st.sampled_from(["", "", ")", "\0"])
    )
    with contextlib.suppress(gr.UsageError):
        steps = resolve_pipeline(text)
        assert resolve_pipeline(format_pipeline(steps)) == steps


@SEEDED
@given(st.lists(st.sampled_from([*"/:*0a-é", "/job:", "/device:", "/cpu:", "/task:", "9" * 30])))
def test_any_device_name_is_rejected_or_prints_back(parts):
    device = parse_device("".join(parts))
    assert device is None or parse_device(str(device)) == device
