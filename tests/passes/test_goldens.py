"""Each testdata/passes/<pass>/<case>.pbtxt, through the pass contract and against <case>.txt.

Header comments give `passes` (default: the folder's name), `inputs`, `outputs`, `runs: no` and,
for an approximate pass, `min_cosine`.
"""

import re
from pathlib import Path

import pytest

from graphrewrite.testing import assert_pass_contract
from tests.support.verifying import worker  # noqa: F401

CASES = sorted((Path(__file__).parents[2] / "testdata" / "passes").glob("*/*.pbtxt"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.stem}")
def test_golden(case, golden):
    header = dict(re.findall(r"^# (\w+): (.*)$", case.read_text(), re.MULTILINE))
    model = assert_pass_contract(
        case,
        header.get("passes", case.parent.name),
        inputs=header.get("inputs", ""),
        outputs=header.get("outputs", ""),
        verify=header.get("runs") != "no",
        min_cosine=float(header["min_cosine"]) if "min_cosine" in header else None,
    )
    golden(case.with_suffix(".txt"), str(model))
