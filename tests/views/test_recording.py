import base64
import contextlib
import os
import re
import sys
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import graphrewrite as gr
from graphrewrite.cli import terminal
from graphrewrite.passes.registry import PassTable
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.verification.results import Comparison, Outcome, Verification
from graphrewrite.views.drawing import dot
from graphrewrite.views.drawing.places import PlaceRecorder
from graphrewrite.views.reference import describe_step, format_page
from graphrewrite.views.report_html import HtmlReport
from tests.support.views import DEMO, HOSTILE, add_node, calling, chain, hostile, written

needs_dot = pytest.mark.skipif(not dot.has_dot(), reason="Graphviz is not installed")
SPELLED = HOSTILE.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def drawings(self):
        encoded = (link.partition(",")[2] for link in self.links if link.startswith("data:"))
        return [ElementTree.fromstring(base64.b64decode(svg)) for svg in encoded]


@needs_dot
def test_the_page_stands_alone_and_draws_each_change(tmp_path, cli):
    assert cli("rewrite", DEMO, tmp_path / "out", f"--report={tmp_path}/r.html")[0] == 0
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    for text in ("68 → 64", "sink_into_branches", "nodes sunk: 2", "Not verified"):
        assert text in page.text
    assert all(link.startswith(("data:", "#")) for link in page.links)
    before, after = ("".join(drawing.itertext()) for drawing in page.drawings()[:2])
    assert "DeviceIndex" in before
    assert "Const" in after
    assert "Const" not in before


def test_the_page_is_written_without_dot(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli("rewrite", DEMO, tmp_path / "out", f"--report={tmp_path}/r.html")[0] == 0
    assert "apt install graphviz" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_the_page_shows_a_failed_verification(monkeypatch):
    monkeypatch.setattr(dot, "has_dot", lambda: False)
    model = gr.from_proto(chain("a"))
    row = Comparison(
        name="a:0", loader="it", outcome=Outcome.DIFFERENT, calls=2, max_absolute_error=float("inf")
    )
    result = Verification(differences=(HOSTILE,), comparisons=(row,), first_pass="culprit")
    source = HtmlReport(model).render(
        gr.run(model, []), source="m", outcome="", verification=result.to_dict()
    )
    page = Page(source)
    for text in ("The models are different, first after culprit", SPELLED, "a:0itdifferent2inf-"):
        assert text in page.text
    assert "script" not in page.tags


def test_places_of_one_kind_are_drawn_once():
    graph = calling()
    for index in range(200):
        add_node(graph.node, f"copy{index}", "Identity", "x")
        add_node(graph.node, f"y{index}", "Neg", f"copy{index}")
    model, places = gr.from_proto(graph), []
    with PlaceRecorder(model).watching(places):
        gr.run(model, "remove_identities")
    [place] = places
    assert place.alike == 199
    marks = [{v.title: v.mark for v in side.vertices} for side in (place.before, place.after)]
    assert marks == [
        {"Placeholder": "", "Identity": "removed", "Neg": "changed"},
        {"Placeholder": "", "Neg": "changed"},
    ]


def test_skips_are_grouped(monkeypatch):
    @gr.rule("Neg")
    def decline(node, ctx):
        ctx.skip(node, "it is odd" if int(node.name[1:]) % 2 else f"it is {node.name}")

    monkeypatch.setattr(dot, "has_dot", lambda: False)
    model = gr.from_proto(chain(f"n{index}" for index in range(2000)))
    page = HtmlReport(model)
    report = run_pipeline(model, [gr.Rules([decline])])
    assert "skipped n1 and 999 more: it is odd" in str(report)
    assert len(str(report).splitlines()) < 10
    source = page.render(report, source="m", outcome="", verification=None)
    assert "Skipped 1,000: it is odd" in source
    assert source.count("<li>") < 50


def test_a_dump_follows_each_pass_that_changed_something(tmp_path, cli):
    dumps = tmp_path / "dumps"
    command = ("rewrite", DEMO, tmp_path / "out", f"--dump_dir={dumps}")
    assert cli(*command, "--passes=fold_branches,fold_device_index,fold_branches")[0] == 0
    names = ["000_input.txt", "001_fold_device_index.txt", "002_fold_branches.txt"]
    assert sorted(os.listdir(dumps)) == names
    assert (dumps / names[0]).read_text() == str(gr.load(DEMO))
    assert (dumps / names[2]).read_text() == str(gr.load(tmp_path / "out"))

    (dumps / "notes.txt").touch()
    assert "holds dumps" in cli("rewrite", DEMO, tmp_path / "other", command[-1])[2]
    assert cli(*command, "--passes=", "--overwrite")[0] == 0
    assert sorted(os.listdir(dumps)) == ["000_input.txt", "notes.txt"]


@pytest.mark.parametrize(
    "flag",
    [
        "--report={tmp}",
        "--report=",
        "--report={tmp}/file/r.html",
        "--report={tmp}/" + "r" * 300,
        "--report={tmp}/r.txt",
        "--report={tmp}/out",
        "--report={tmp}/out/r.html",
        "--report={demo}/r.html",
        "--dump_dir={tmp}/file",
        "--dump_dir={tmp}/out",
        "--dump_dir={demo}",
    ],
)
def test_a_bad_path_is_refused_before_any_pass_runs(tmp_path, cli, monkeypatch, flag):
    monkeypatch.setattr("graphrewrite.pipeline.runner.run_pass", pytest.fail)
    (tmp_path / "file").touch()
    status, out, _ = cli("rewrite", DEMO, tmp_path / "out", flag.format(tmp=tmp_path, demo=DEMO))
    assert (status, out) == (2, "")
    assert os.listdir(tmp_path) == ["file"]


@contextlib.contextmanager
def on_terminal(monkeypatch, stream):
    """Puts a standard stream on a terminal, and gives a function that reads what is new there."""
    pty = pytest.importorskip("pty")
    master, slave = pty.openpty()
    os.set_blocking(master, False)

    def read():
        with contextlib.suppress(BlockingIOError):
            return os.read(master, 2**16).decode(errors="replace")
        return ""

    with open(slave, "w", encoding="utf-8") as file, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "200")
        patch.setattr(sys, stream, file)
        yield read
    os.close(master)


def read_until(read, text):
    seen, deadline = "", time.monotonic() + 30
    while text not in seen and time.monotonic() < deadline:
        seen += read()
        time.sleep(0.01)
    return seen


def test_progress_shows_only_on_a_terminal(monkeypatch, capfd):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    with terminal.progress("Piped"):
        time.sleep(0.15)
    assert capfd.readouterr() == ("", "")
    with on_terminal(monkeypatch, "stderr") as read, terminal.progress("Starting") as say:
        say(HOSTILE)
        assert SPELLED in read_until(read, SPELLED)


def test_hostile_text_stays_text_on_a_terminal(monkeypatch):
    with on_terminal(monkeypatch, "stdout") as read:
        terminal.show(f"{HOSTILE}\nend", {"^end": "bold"})
        assert read_until(read, "end") == f"{SPELLED}\r\n\x1b[1mend\x1b[0m\r\n"


def test_a_narrow_terminal_gets_rows_folded_under_their_column(monkeypatch):
    with on_terminal(monkeypatch, "stdout") as read, monkeypatch.context() as patch:
        patch.setenv("COLUMNS", "24")
        terminal.show("prune  exact  Removes a-long/unbroken_name now.")
        lines = read_until(read, "now.").splitlines()
    assert lines == ["prune  exact  Removes", f"{'':14}a-long/unbroken_name", f"{'':14}now."]


@pytest.mark.parametrize("name", ["portable", "sink_into_branches"])
def test_the_page_of_a_pass_is_filled_to_any_width(name):
    page = describe_step(PassTable()[name])
    narrow = format_page(page, 60)
    assert max(map(len, narrow.splitlines())) <= 60
    assert narrow.split() == format_page(page, 100).split()


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", "--all"],
        ["inspect", "--find=*"],
        ["inspect", "--nodes"],
        ["diff", "--all", DEMO],
    ],
)
def test_hostile_text_stays_text_in_every_listing(tmp_path, cli, command):
    _, out, err = cli(*command, written(hostile(), tmp_path / "graph.pb"))
    assert (SPELLED in out, "\x1b" in out, err) == (True, False, "")


@needs_dot
def test_hostile_text_stays_text_in_drawings_pages_and_dumps(tmp_path, cli):
    path = written(hostile(), tmp_path / "<script>.pb")
    assert cli("draw", path, tmp_path / "a.svg")[0] == 0
    flags = (f"--report={tmp_path}/r.html", f"--dump_dir={tmp_path}/dumps")
    assert cli("rewrite", path, tmp_path / "out.pb", "--passes=inline_functions", *flags)[0] == 0
    assert SPELLED in (tmp_path / "dumps" / "000_input.txt").read_text()
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert "<script>.pb" in page.text
    drawing = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert SPELLED in drawing.itertext()
    tooltip = f"{SPELLED}/n".replace("\\", "\N{REVERSE SOLIDUS OPERATOR}")
    assert tooltip in [value for each in drawing.iter() for value in each.attrib.values()]
    for svg in (drawing, *page.drawings()):
        tags = {re.sub("{.*}", "", element.tag) for element in svg.iter()}
        assert tags <= {"svg", "g", "a", "title", "text", "path", "polygon", "polyline"}
