import json

import pytest

from graphrewrite.api import inspect as inspect_api
from tests.support.views import DEMO

PLUGIN = """
import dataclasses
import graphrewrite as gr

@gr.rule("Tanh")
def stumble(node, ctx):
    raise ValueError("on purpose")

@dataclasses.dataclass(frozen=True)
class Stumbling(gr.Preset):
    def steps(self):
        return [gr.Rules([stumble])]
"""


def failure(cli, *words):
    status, out, err = cli(*words, "--json")
    [(key, error)] = json.loads(out).items()
    assert key == "error" and error["message"].splitlines()[0] in err
    assert cli(*words)[:2] == (status, "")
    return status, error


@pytest.mark.parametrize(
    ("words", "status", "kind"),
    [
        (["inspect", "absent"], 3, "model"),
        (["inspect", DEMO, "--function=absent"], 2, "usage"),
        (["inspect", DEMO, "--absent"], 2, "usage"),
        (["inspect"], 2, "usage"),
        (["absent"], 2, "usage"),
        (["passes", "absent"], 2, "usage"),
    ],
)
def test_a_failure_is_json_and_keeps_its_exit_code(cli, words, status, kind):
    code, error = failure(cli, *words)
    assert (code, error["kind"], set(error)) == (status, kind, {"kind", "message"})


def test_a_failed_pass_is_named_with_its_function_and_node(cli, tmp_path):
    (tmp_path / "stumbling.py").write_text(PLUGIN)
    flags = ("--passes=stumbling", f"--plugin={tmp_path}/stumbling.py")
    status, error = failure(cli, "rewrite", DEMO, tmp_path / "out", *flags)
    assert (status, error["kind"]) == (3, "pass")
    assert f"The pass {error['pass']} failed" in error["message"]
    assert error["function"].startswith("__inference_squash_") and error["node"] == "Tanh"


def test_a_pass_that_refuses_is_named(cli, tmp_path):
    passes = "--passes=keep_signatures(names=['absent'])"
    status, error = failure(cli, "rewrite", DEMO, tmp_path / "out", passes)
    assert (status, error["kind"], error["pass"]) == (2, "usage", "keep_signatures")


@pytest.mark.parametrize(
    ("raised", "status", "kind"), [(MemoryError, 3, "memory"), (KeyError, 5, "bug")]
)
def test_unforeseen_failures_are_json_too(cli, monkeypatch, raised, status, kind):
    def fail(model):
        raise raised("x")

    monkeypatch.setattr(inspect_api, "summarize", fail)
    code, error = failure(cli, "inspect", DEMO)
    assert (code, error["kind"]) == (status, kind)
