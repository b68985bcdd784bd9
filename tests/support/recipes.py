"""Runs the commands on a page of the manual."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def sections_of(page):
    """The text of each section, by its title."""
    return dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (DOCS / page).read_text(), re.M | re.S))


def run_section(text, cli):
    """What each command printed. It must exit with 0, or with 1 where its comment says so."""
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    printed = []
    for line in script.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        status, out, err = cli(*arguments)
        assert (program, status) == ("graphrewrite", int("# Exits with 1" in line)), out + err
        printed.append(out)
    return printed
