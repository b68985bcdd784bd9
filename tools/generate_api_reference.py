"""Writes docs/api.md from the signatures and docstrings of the public names.

python tools/generate_api_reference.py [--check]
"""

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path

import graphrewrite as gr
from graphrewrite import formulas, testing

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
INTRODUCTION = """\
<!-- Written by tools/generate_api_reference.py. Edit the docstrings instead. -->

# API reference

Every public name of `graphrewrite`, `graphrewrite.formulas` and `graphrewrite.testing`.
[The Python library](python.md) and [Writing passes](writing-passes.md) introduce them.
The classes in `graphrewrite.passes` are in [Passes](passes.md).
"""
# Users make these themselves. The other classes are subclassed, or only handed to them.
CONSTRUCTED = (gr.Builder, gr.FunctionRef, gr.Rules, gr.Shape, gr.Tensor, gr.UntilStable)


@dataclasses.dataclass
class Member:
    name: str
    signature: str
    doc: str
    result: str = ""
    is_field: bool = False


def is_ours(item):
    return getattr(item, "__module__", "").startswith("graphrewrite.")


@functools.cache
def definition(item):
    """The syntax tree, which spells annotations as the source does in every Python version."""
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def signature(name, function):
    """With annotations as they are written, and the values of the defaults."""
    tree = definition(function)
    written = {arg.arg: arg.annotation for arg in ast.walk(tree.args) if isinstance(arg, ast.arg)}
    parameters = [
        p.replace(annotation=Verbatim(ast.unparse(written[p.name])))
        for p in inspect.signature(function).parameters.values()
        if written[p.name]
    ]
    return f"{name}{inspect.Signature(parameters)} -> {ast.unparse(tree.returns)}"


class Verbatim(str):
    __repr__ = str.__str__


def own_members(cls):
    body = definition(cls).body
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign):
            name, result = node.target.id, ast.unparse(node.annotation)
            doc = inspect.cleandoc(following.value.value) if isinstance(following, ast.Expr) else ""
            yield Member(name, f"{name}: {result}", doc, result, is_field=True)
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            item, result = vars(cls)[node.name], ast.unparse(node.returns)
            if isinstance(item, property | functools.cached_property):
                text = f"{node.name}: {result}" + " (settable)" * bool(getattr(item, "fset", None))
            else:
                text = signature(node.name, getattr(cls, node.name))
            yield Member(node.name, text, ast.get_docstring(node) or "", result)


def public_members(cls, documented=()):
    """With the inherited ones, unless their class is among the `documented`."""
    found = {}
    for base in itertools.takewhile(lambda b: b is cls or b not in documented, cls.__mro__):
        for member in own_members(base) if is_ours(base) else ():
            if not member.name.startswith("_"):
                _, first = found.setdefault(member.name, (base, member))
                first.doc = first.doc or member.doc  # An override may rely on its base's docstring.
    return list(found.values())


def exported():
    items = {name: getattr(gr, name) for name in gr.__all__}
    items |= {f"testing.{name}": getattr(testing, name) for name in testing.__all__}
    items |= {f"formulas.{name}": getattr(formulas, name) for name in formulas.__all__}
    return {name: item for name, item in sorted(items.items()) if callable(item) and is_ours(item)}


def returned_classes(items):
    """The classes that are not exported, but that the exported names return."""
    found = list(items)
    for item in found:
        if inspect.isclass(item):
            results = [(base, member.result) for base, member in public_members(item)]
        else:
            results = [(item, ast.unparse(definition(item).returns))]
        for owner, result in results:
            scope = vars(inspect.getmodule(owner))
            for cls in map(scope.get, re.findall(r"\w+", result)):
                is_new = inspect.isclass(cls) and is_ours(cls) and cls not in found
                if is_new and not any(cls in getattr(other, "__mro__", ()) for other in found):
                    found.append(cls)
    return {cls.__name__: cls for cls in sorted(found[len(items) :], key=lambda c: c.__name__)}


def format_entry(name, item, documented):
    tree = definition(item)
    blocks = [f"### {name}"]
    if inspect.isfunction(item):
        blocks.append(f"`{signature(name, item)}`")
    elif item in CONSTRUCTED:
        parameters = inspect.signature(item).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        blocks.append(f"`{name}{bare}`".replace("<factory>", "..."))
    blocks.append(ast.get_docstring(tree))
    if inspect.isclass(item):
        if base := next((base for base in item.__mro__[1:] if base in documented), None):
            blocks.append(f"A subclass of [`{base.__name__}`](#{base.__name__.lower()}).")
        if issubclass(item, enum.Enum):
            blocks.append(f"Members: {', '.join(f'`{key}`' for key in item.__members__)}.")
        blocks.append("\n".join(format_member(m) for _, m in public_members(item, documented)))
    return "\n\n".join(filter(None, blocks))


def format_member(member):
    doc = f"<br>\n{textwrap.indent(member.doc, '  ')}" if member.doc else ""
    return f"- `{member.signature}`{doc}"


def sections():
    items = exported()
    return {
        "Functions": {name: item for name, item in items.items() if inspect.isfunction(item)},
        "Classes": {name: item for name, item in items.items() if inspect.isclass(item)},
        "Classes that are only returned": returned_classes(items.values()),
    }


def format_page():
    by_title = sections()
    documented = {item for items in by_title.values() for item in items.values()}
    blocks = []
    for title, items in by_title.items():
        links = ", ".join(f"[`{name}`](#{name.lower().replace('.', '')})" for name in items)
        blocks += [f"## {title}", textwrap.fill(links, 100, break_on_hyphens=False)]
        blocks += [format_entry(name, item, documented) for name, item in items.items()]
    return INTRODUCTION + "\n" + "\n\n".join(blocks) + "\n"


def undocumented():
    """The public functions, classes, methods and properties without a docstring."""
    for items in sections().values():
        for name, item in items.items():
            if not ast.get_docstring(definition(item)):
                yield name
            for _, member in public_members(item) if inspect.isclass(item) else ():
                if not (member.doc or member.is_field):
                    yield f"{name}.{member.name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--check", action="store_true", help="fail if the page is stale or a docstring is missing"
    )
    args = parser.parse_args()
    text = format_page()
    if not args.check:
        PAGE.write_text(text, encoding="utf-8")
    elif missing := list(undocumented()):
        sys.exit(f"These public names have no docstring: {', '.join(missing)}.")
    elif not PAGE.is_file() or PAGE.read_text(encoding="utf-8") != text:
        sys.exit(f"{PAGE} is out of date. Run tools/generate_api_reference.py.")


if __name__ == "__main__":
    main()
