"""Two limits that keep the package easy to find one's way in."""

import ast
from collections import Counter
from pathlib import Path

import graphrewrite as gr

PACKAGE = Path(gr.__file__).parent
LOCAL_REWRITES = ("folding", "compatibility", "fusion")
INTERNALS = ("graphrewrite.ir.", "graphrewrite.analysis.", "graphrewrite.runtime.")


def private_imports(path):
    """The names that a module imports from the graph view and below, and that users do not get."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = prefix + alias.name
                is_internal = name.startswith(INTERNALS) and ".ir.types" not in name
                if is_internal and alias.name not in gr.__all__:
                    yield f"{path.name}: {name}"


def test_no_folder_has_more_than_20_modules():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    assert not {folder: size for folder, size in sizes.items() if size > 20}


def test_local_rewrites_import_at_most_3_private_names():
    paths = [
        path for theme in LOCAL_REWRITES for path in (PACKAGE / "passes" / theme).rglob("*.py")
    ]
    found = [name for path in paths for name in private_imports(path)]
    assert paths
    assert len(found) <= 3, found
