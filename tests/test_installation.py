"""The package requires what it imports, and explains a TensorFlow that does not load."""

import ast
import importlib.metadata
import itertools
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import graphrewrite as gr

ROOT = Path(__file__).parents[1]


def install_tensorflow(site, builds, code=""):
    for name in builds:
        (site / "tensorflow").mkdir(exist_ok=True)
        (site / "tensorflow" / "__init__.py").write_text(code)
        folder = site / f"{name.replace('-', '_')}-2.18.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 2.18.0\n")
        (folder / "top_level.txt").write_text("tensorflow\n")


@pytest.fixture
def metadata(monkeypatch):
    given = {}
    setuptools = types.SimpleNamespace(setup=given.update, find_packages=dict)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    runpy.run_path(str(ROOT / "setup.py"))
    return given


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def top_level_imports():
    """The packages that a module imports as soon as it is loaded."""
    for path in (ROOT / "graphrewrite").rglob("*.py"):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(statement, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                yield statement.module.partition(".")[0]


def test_tensorflow_is_always_required(metadata):
    assert "tensorflow" in names(metadata["install_requires"])
    assert metadata["version"] == gr.__version__


def test_every_requirement_of_users_has_a_lowest_version(metadata):
    extras = [texts for extra, texts in metadata["extras_require"].items() if extra != "dev"]
    for text in itertools.chain(metadata["install_requires"], *extras):
        assert ">=" in {each.operator for each in Requirement(text).specifier}, text


@pytest.mark.parametrize(("name", "version"), [("protobuf", "4.24.4"), ("onnx", "1.19.0")])
def test_versions_that_crash_are_ruled_out(metadata, name, version):
    texts = [*metadata["install_requires"], *metadata["extras_require"]["converters"]]
    [requirement] = [each for each in map(Requirement, texts) if each.name == name]
    assert version not in requirement.specifier


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it knows the providers of few packages")
def test_every_imported_package_is_required(metadata):
    providers = importlib.metadata.packages_distributions()
    required = names(metadata["install_requires"])
    for package in set(top_level_imports()) - sys.stdlib_module_names - {"graphrewrite"}:
        assert names(providers.get(package, [package])) & required, package


def test_the_manual_lists_what_an_installation_without_dependencies_lacks(metadata):
    manual = (ROOT / "docs" / "compatibility.md").read_text(encoding="utf-8")
    listed = re.search(r"--no-deps \.\npip install (.*)", manual)[1].split()
    brought_by_tensorflow = {"tensorflow", "absl-py", "ml-dtypes", "numpy", "protobuf"}
    assert names(listed) == names(metadata["install_requires"]) - brought_by_tensorflow


def failure_of_inspect(site, prelude=""):
    script = f"import sys; {prelude}\nfrom graphrewrite.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "inspect", ROOT / "testdata" / "demo"],
        env=os.environ | {"GRAPHREWRITE_CACHE": str(site), "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr


def test_a_missing_tensorflow_is_named(tmp_path):
    hide = (
        "from importlib.machinery import PathFinder; find = PathFinder.find_spec\n"
        "PathFinder.find_spec = lambda name, *at: None if name == 'tensorflow' else find(name, *at)"
    )
    message = failure_of_inspect(tmp_path, hide)
    assert "TensorFlow is not installed. Run `pip install 'tensorflow>=" in message


def test_a_mixed_installation_is_named(tmp_path):
    install_tensorflow(tmp_path, ["tensorflow", "tensorflow-cpu"], "raise OSError('no symbol')")
    message = failure_of_inspect(tmp_path)
    assert "OSError: no symbol" in message
    assert "tensorflow-cpu 2.18.0 are installed over each other" in message
