"""A pass's reference page, read off its class."""

from __future__ import annotations

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.pipeline.passes import Preset, Step, default_of, options_of, passes_in
from graphrewrite.pipeline.text import describe_type


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    type: str
    default: str | None  # As a literal; None when the option must be given.
    help: str


@dataclass(frozen=True, kw_only=True)
class Page:
    name: str
    is_preset: bool
    is_plugin: bool
    guarantee: str
    summary: str
    description: str
    options: list[Option]
    steps: list[str]  # What a preset runs with its default options.

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def describe_step(step: type[Step]) -> Page:
    text, _, option_text = inspect.cleandoc(step.__doc__ or "").partition("\nOptions:\n")
    summary, _, description = text.strip().partition("\n\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", option_text, re.MULTILINE)
    helps = {name: " ".join(help_text.split()) for name, help_text in entries}
    options = [
        Option(
            name=option.name,
            type=describe_type(option),
            default=None if default_of(option) is dataclasses.MISSING else repr(default_of(option)),
            help=helps.get(option.name, ""),
        )
        for option in options_of(step)
    ]
    is_preset = issubclass(step, Preset)
    can_expand = is_preset and all(option.default is not None for option in options)
    return Page(
        name=step.name,
        is_preset=is_preset,
        is_plugin=not step.__module__.startswith("graphrewrite."),
        guarantee=step.guarantee,
        summary=" ".join(summary.split()),
        description=description,
        options=options,
        steps=list(dict.fromkeys(each.name for each in passes_in([step()]))) if can_expand else [],
    )


def format_index(pages: Sequence[Page]) -> str:
    width = max(len(page.name) for page in pages)
    lines = []
    for title, listed in _sections(pages).items():
        lines.append(f"{title}:")
        for page in listed:
            lines.append(f"  {page.name:<{width}}  {page.guarantee:<9}  {page.summary}".rstrip())
            if page.is_plugin and page.options:  # No manual lists these.
                lines.append(f"  {'':<{width + 11}}  Options: {_format_options(page)}")
        lines.append("")
    return "\n".join([*lines, "`graphrewrite passes NAME` describes one, with its options."])


def _sections(pages: Sequence[Page]) -> dict[str, list[Page]]:
    sections: dict[str, list[Page]] = {"Presets": [], "Passes": [], "Plugins": []}
    for page in pages:
        title = "Plugins" if page.is_plugin else "Presets" if page.is_preset else "Passes"
        sections[title].append(page)
    return {title: listed for title, listed in sections.items() if listed}


def _format_options(page: Page) -> str:
    return ", ".join(f"{option.name}={option.default or '...'}" for option in page.options)


def format_page(page: Page) -> str:
    paragraphs = [f"{page.name} ({page.guarantee}): {page.summary}", page.description]
    if page.steps:
        paragraphs.append(textwrap.fill(f"It runs: {', '.join(page.steps)}.", 96))
    if page.options:
        lines = ["Options:"]
        for option in page.options:
            default = "required" if option.default is None else f"default {option.default}"
            lines.append(f"  {option.name}: {option.type} ({default})")
            lines += textwrap.wrap(
                option.help, 96, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
        paragraphs.append("\n".join(lines))
    return "\n\n".join(filter(None, paragraphs))


def format_manual(pages: Sequence[Page]) -> str:
    """The pages as Markdown: for each kind a table, and then its pages."""
    blocks = []
    for title, listed in _sections(pages).items():
        rows = [(f"[`{p.name}`](#{p.name})", p.guarantee, p.summary) for p in listed]
        blocks += [f"## {title}", _markdown_table(("Name", "Guarantee", "What it does"), rows)]
        blocks += map(_markdown_page, listed)
    return "\n\n".join(blocks)


def _markdown_page(page: Page) -> str:
    blocks = [f"### {page.name}", f"{page.summary} Guarantee: `{page.guarantee}`."]
    blocks.append(page.description)
    if page.steps:
        links = ", ".join(f"[`{name}`](#{name})" for name in page.steps)
        blocks.append(textwrap.fill(f"It runs: {links}.", 100))
    if page.options:
        rows = [
            (f"`{o.name}`", f"`{o.type}`", f"`{o.default}`" if o.default else "required", o.help)
            for o in page.options
        ]
        blocks.append(_markdown_table(("Option", "Type", "Default", "Meaning"), rows))
    return "\n\n".join(filter(None, blocks))


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))
