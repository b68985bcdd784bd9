"""The benchmarks cover every command and pass, and time fairly."""

import importlib
from pathlib import Path

import pytest

import graphrewrite as gr
from graphrewrite.cli.main import COMMANDS, parse_arguments
from graphrewrite.passes.registry import resolve_pipeline

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "testdata" / "demo"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def test_every_command_has_a_case(tool, tmp_path):
    cases = tool("benchmarks.commands").cases_for(DEMO, tmp_path)
    assert [parse_arguments(case.words).command for case in cases.values()] == list(COMMANDS)


def test_every_pass_has_the_options_that_it_needs(tool, tmp_path):
    texts = tool("benchmarks.pass_options").pass_texts(gr.load(DEMO), tmp_path)
    assert [step.name for step in resolve_pipeline(list(texts.values()))] == list(texts)


def test_who_goes_first_rotates_and_the_warm_up_does_not_count(tool):
    stopwatch, order = tool("stopwatch"), []

    def contestant(name):
        def turn():
            order.append(name)
            return stopwatch.Time(len(order), 1)

        return turn

    a, b = stopwatch.in_turns([contestant("a"), contestant("b")], turns=2)
    assert "".join(order) == "abbaab"
    assert [time.wall for time in a + b] == [4, 5, 3, 6]


def test_two_checkouts_are_compared(tool, capsys):
    flags = ["--models=demo", "--only=check", "--turns=1", "--no_warm_up", f"--against={ROOT}"]
    assert not tool("benchmark").main(["commands", *flags])
    [row] = (line for line in capsys.readouterr().out.splitlines() if "`check`" in line)
    assert row.count("(CPU ") == 4
