import html.parser
import json
import subprocess
import sys

import pytest

import graphrewrite as gr
from graphrewrite.measure.profile_results import Cost, Profile
from graphrewrite.verification.results import Comparison, Outcome
from graphrewrite.views.drawing import dot
from tests.support.views import DEMO, HOSTILE, chain


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    model, path = gr.load(DEMO), tmp_path_factory.mktemp("viewing") / "prepared"
    gr.run(model, "prepare")
    gr.save(model, path)
    return path


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("inspect", {}),
        ("inspect", {"find": "dense"}),
        ("inspect", {"function": "squash_48"}),
        ("diff", {}),
        ("draw", {"around": "dense:0", "depth": 1}),
    ],
)
def test_a_function_gives_what_its_command_prints(cli, prepared, tmp_path, command, options):
    more = {"diff": [prepared], "draw": [tmp_path / "graph.dot"]}.get(command, [])
    words = [command, DEMO, *more, *(f"--{name}={value}" for name, value in options.items())]
    out, as_json = cli(*words)[1], json.loads(cli(*words, "--json")[1])
    for model in (DEMO, gr.load(DEMO)):
        result = getattr(gr, command)(model, *more, **options)
        assert (f"{result}\n", result.to_dict()) == (out, as_json)


def test_a_model_is_inspected_as_it_is_now_and_left_alone():
    model = gr.load(DEMO)
    gr.run(model, "fold_device_index(device='CPU')")
    before = str(model)
    result = gr.inspect(model).to_dict()
    assert (result["passes"]["fold_device_index"], result["passes"]["fold_branches"]) == (
        "no_change",
        "change",
    )
    assert str(model) == before
    assert not any(str(DEMO) in advice["command"] for advice in result["advice"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.inspect(chain("a")), "Use from_proto"),
        (lambda: gr.inspect(gr.load(DEMO), tags="serve"), "a Model has its own"),
        (lambda: gr.inspect(DEMO, find="x", nodes=True), "only one"),
        (lambda: gr.draw(DEMO, all=True, signature="serving_default"), "only one"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(gr.UsageError, match=message):
        call()


def test_the_import_is_light_and_no_submodule_hides_a_function():
    script = """
import importlib, pkgutil, sys, graphrewrite as gr
assert not {"numpy", "google.protobuf", "fsspec"} & set(sys.modules)
modules = {m.name for m in pkgutil.iter_modules(gr.__path__)}
assert modules & set(gr.__all__) == {"formulas", "ops", "passes"}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


class Warn(gr.ModelPass):
    def run(self, model, ctx):
        ctx.warn(HOSTILE)


def hostile_model():
    message = chain([HOSTILE])
    message.node[-1].device = HOSTILE
    return gr.from_proto(message)


@pytest.mark.parametrize(
    "shown",
    [
        hostile_model,
        lambda: gr.inspect(hostile_model()),
        lambda: gr.inspect(hostile_model(), find="*"),
        lambda: gr.diff(hostile_model(), gr.from_proto(chain("b"))),
        lambda: gr.run(hostile_model(), [Warn()]),
        lambda: gr.Verification(
            comparisons=(Comparison(name=HOSTILE, loader="l", outcome=Outcome.EQUAL, calls=1),),
            notes=(HOSTILE,),
        ),
        lambda: Profile(
            signature=HOSTILE,
            input_shapes={},
            latency_seconds=1,
            kernels=1,
            share_between_kernels=0,
            ops=(Cost(name="Neg", seconds=1, kernels=1),),
            scopes=(Cost(name=HOSTILE, seconds=1, kernels=1),),
        ),
    ],
)
def test_a_notebook_gets_tables_in_which_names_stay_text(shown):
    page = Page(shown()._repr_html_())
    assert "table" in page.tags and "script" not in page.tags
    assert "<script>alert(1)</script>" in page.text and "\x1b" not in page.text


def test_a_drawing_is_an_image_or_says_what_it_lacks(monkeypatch):
    drawing = gr.draw(hostile_model())
    assert drawing.to_dict() == {"output": None, "nodes": 2, "edges": 1, "collapsed": False}
    assert ("img" in Page(drawing._repr_html_()).tags) is dot.has_dot()
    monkeypatch.setattr(dot, "has_dot", lambda: False)
    assert "apt install graphviz" in Page(drawing._repr_html_()).text
