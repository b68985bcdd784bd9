import random
import re
from xml.etree import ElementTree

import pytest
import tensorflow as tf

import graphrewrite as gr
from graphrewrite.views.drawing import dot
from graphrewrite.views.drawing.collapsing import collapsed
from graphrewrite.views.drawing.sketch import boxes_around
from graphrewrite.views.drawing.sketching import sketch_around, sketch_graph, sketch_outputs
from tests.support import graphs
from tests.support.views import DEMO, add_function, add_node, calling, chain, tangle, written

needs_dot = pytest.mark.skipif(not dot.has_dot(), reason="Graphviz is not installed")


def edges(sketch, kind="data"):
    return {(e.source.title, e.target.title) for e in sketch.edges if e.kind == kind}


def boxes(sketch, title):
    vertex = next(vertex for vertex in sketch.vertices if vertex.title == title)
    return [(box.kind, box.title) for box in boxes_around(vertex.box)]


def represented(sketch):
    """How many nodes a collapsed sketch stands for."""
    counts = (v.name.split()[0] if v.role == "group" else "1" for v in sketch.vertices)
    return sum(int(count.replace(",", "")) for count in counts)


def test_edges_run_through_calls_and_into_branches():
    sketch = sketch_outputs(gr.load(DEMO))
    assert edges(sketch) >= {
        ("input x", "Mul"),
        ("Mul", "Maximum"),
        ("input refine", "StatelessIf"),
        ("VarHandleOp", "ReadVariableOp"),
        ("Identity", "Tanh"),
        ("Identity", "output y"),
    }
    assert ("ReadVariableOp", "NoOp") in edges(sketch, "control")
    assert boxes(sketch, "Tanh")[0] == ("xla", "XLA: squash_48")
    assert boxes(sketch, "Maximum")[:2] == [
        ("function", "branch_1"),
        ("control", "features/indexed_case"),
    ]
    assert "SaveV2" not in {vertex.title for vertex in sketch.vertices}
    assert "SaveV2" in {vertex.title for vertex in sketch_graph(gr.load(DEMO).graph).vertices}


@pytest.mark.parametrize("is_v1", [True, False])
def test_a_loop_is_a_box_with_back_edges(is_v1):
    def build():
        x = graphs.placeholder("x")
        tf.sqrt(tf.while_loop(lambda s: s < 9.0, lambda s: (tf.square(s),), (x,))[0])

    if is_v1:
        tf.compat.v1.disable_control_flow_v2()
    try:
        sketch = sketch_outputs(graphs.model_of(build))
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert boxes(sketch, "Square")[-1][0] == "control"
    assert boxes(sketch, "Sqrt") == []
    assert {target for _, target in edges(sketch, "back")} == {
        "Merge" if is_v1 else "loop variable"
    }


def test_devices_have_colours_and_control_edges_are_dashed():
    graph = chain("abc")
    for node, device in zip(graph.node[1:], ("/cpu:0", "/device:CPU:0", "/gpu:0"), strict=True):
        node.device = device
    graph.node[3].input.append("^x")
    source = dot.to_dot(sketch_outputs(gr.from_proto(graph)))
    x, a, b, c = re.findall(r'fillcolor="(#\w+)"', source)
    assert a == b
    assert len({x, a, c}) == 3
    assert re.findall(r"(n\d -> n\d).*dashed", source) == ["n0 -> n3"]


def test_around_follows_the_address_that_it_is_given():
    graph = calling("f_1", "f_1")
    add_function(graph, "f_1")
    sketch = sketch_around(gr.from_proto(graph).graph, "call1/leak:0", 1)
    found = [(v.prefix + v.name, v.mark, v.hidden_edges) for v in sketch.vertices]
    assert found == [("call0", "", 1), ("call1/leak", "focus", 0)]
    line = gr.from_proto(chain("abcdefg")).graph
    assert [vertex.name for vertex in sketch_around(line, "d", 2).vertices] == list("bcdef")


def test_a_large_graph_is_collapsed_by_scope_and_then_by_name():
    names = [f"net/b{b}_l{layer}/n{n}" for b in range(20) for layer in range(6) for n in range(5)]
    sketch = sketch_outputs(gr.from_proto(chain([*names, "y"])))
    titles = [vertex.title for vertex in collapsed(sketch).vertices]
    assert titles == ["Placeholder", *(f"b{block}_*" for block in range(20)), "Neg"]
    assert len(collapsed(sketch).edges) == 21
    assert "b7_l3" in [vertex.title for vertex in collapsed(sketch, 300).vertices]


def dense(size):
    graph, pick = calling(), random.Random(0)
    for index in range(size):
        sources = pick.sample(list(graph.node[-400:]), min(index + 1, 30))
        add_node(graph.node, f"n{index}", "AddN", *(node.name for node in sources))
    return graph


def star(size):
    graph = calling()
    for index in range(size):
        add_node(graph.node, f"n{index}", "Neg", "x")
    return graph


@pytest.mark.parametrize("limit", [10, 100])
@pytest.mark.parametrize(
    "build",
    [
        lambda: chain(f"n{index}" for index in range(2000)),
        lambda: chain("/".join("s" * index) for index in range(1, 400)),
        lambda: star(2000),
        lambda: dense(90),
        lambda: dense(600),
        tangle,
    ],
    ids=["flat", "deep", "star", "dense", "large and dense", "recursive"],
)
def test_any_graph_comes_down_to_what_dot_can_lay_out(build, limit):
    sketch = sketch_outputs(gr.from_proto(build()))
    result = collapsed(sketch, limit)
    assert 1 < len(result.vertices) <= limit
    assert len(result.edges) <= 3 * limit
    assert represented(result) == len(sketch.vertices)


@needs_dot
def test_each_format_is_written(tmp_path, cli):
    for name, start in (("a.svg", b"<?xml"), ("a.png", b"\x89PNG"), ("a.dot", b"digraph")):
        assert cli("draw", DEMO, tmp_path / name) == (0, f"Wrote {tmp_path / name}\n", "")
        assert (tmp_path / name).read_bytes().startswith(start)
    cli("draw", DEMO, tmp_path / "f.svg", "--function=squash_48")
    assert {"Tanh", "argument", "result 0"} < set(
        ElementTree.parse(tmp_path / "f.svg").getroot().itertext()
    )


def test_without_dot_the_source_is_still_written(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli("draw", DEMO, tmp_path / "a.dot")[0] == 0
    status, _, err = cli("draw", DEMO, tmp_path / "a.svg")
    assert status == 2
    assert "apt install graphviz" in err
    assert not (tmp_path / "a.svg").exists()


@needs_dot
def test_a_layout_that_takes_too_long_is_given_up(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(dot, "_TIMEOUT_SECONDS", 0.05)
    path = written(dense(200), tmp_path / "graph.pb")
    status, _, err = cli("draw", path, tmp_path / "a.svg", "--max_nodes=5000")
    assert status == 2
    assert "found no layout" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a.jpg"], "ends in .svg"),
        (["a.dot", "--depth=1"], "goes with --around"),
        (["a.dot", "--around=dens"], "nearest"),
        (["a.dot", "--signature=serving"], "no signature"),
        ([DEMO / "a.dot"], "would change the input"),
    ],
)
def test_wrong_requests_are_explained(tmp_path, cli, flags, message):
    status, _, err = cli("draw", DEMO, tmp_path / flags[0], *flags[1:])
    assert status == 2
    assert message in err
    assert not list(tmp_path.iterdir())
