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
        guarantee=step.guarantee,
        summary=" ".join(summary.split()),
        description=description,
        options=options,
        steps=list(dict.fromkeys(each.name for each in passes_in([step()]))) if can_expand else [],
    )


def format_index(pages: Sequence[Page]) -> str:
    width = max(len(page.name) for page in pages)
    lines = []
    for title, is_preset in (("Presets", True), ("Passes", False)):
        lines.append(f"{title}:")
        listed = (page for page in pages if page.is_preset == is_preset)
        lines += [f"  {p.name:<{width}}  {p.guarantee:<9}  {p.summary}" for p in listed]
    return "\n".join([*lines, "", "`graphrewrite passes NAME` describes one, with its options."])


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
