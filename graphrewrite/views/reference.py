"""A pass's reference page, read off its class."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphrewrite.display import columns
from graphrewrite.pipeline.base import Preset, Step, default_of, options_of, passes_in
from graphrewrite.pipeline.option_types import describe_type
from graphrewrite.views.words import filled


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
        steps=_named_passes(step()) if can_expand else [],
    )


def _named_passes(preset: Step) -> list[str]:
    """Not the helpers in a preset's own module or in a private one, which no pipeline can name."""
    modules = ((each, each.__module__) for each in passes_in([preset]))
    passes = (each for each, name in modules if name != preset.__module__ and "._" not in name)
    return list(dict.fromkeys(each.name for each in passes))


def format_index(pages: Sequence[Page]) -> str:
    rows: list[tuple[str, ...]] = []
    for title, listed in sections_of(pages).items():
        rows.append((f"{title}:",))
        for page in listed:
            rows.append((f"  {page.name}", page.guarantee, page.summary))
            if page.is_plugin and page.options:  # No manual lists these.
                rows.append(("", "", f"Options: {_format_options(page)}"))
        rows.append(())
    return "\n".join(
        [*columns(rows), "`graphrewrite passes NAME` describes one, with its options."]
    )


def sections_of(pages: Sequence[Page]) -> dict[str, list[Page]]:
    sections: dict[str, list[Page]] = {"Presets": [], "Passes": [], "Plugins": []}
    for page in pages:
        title = "Plugins" if page.is_plugin else "Presets" if page.is_preset else "Passes"
        sections[title].append(page)
    return {title: listed for title, listed in sections.items() if listed}


def _format_options(page: Page) -> str:
    return ", ".join(f"{option.name}={option.default or '...'}" for option in page.options)


def format_page(page: Page, width: int) -> str:
    paragraphs = [filled(f"{page.name} ({page.guarantee}): {page.summary}", width)]
    paragraphs += (_refilled(text, width) for text in page.description.split("\n\n"))
    if page.steps:
        paragraphs.append(filled(f"It runs: {', '.join(page.steps)}.", width))
    if page.options:
        lines = ["Options:"]
        for option in page.options:
            default = "required" if option.default is None else f"default {option.default}"
            lines.append(f"  {option.name}: {option.type} ({default})")
            lines.append(filled(option.help, width, " " * 6, " " * 6))
        paragraphs.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, paragraphs))


def _refilled(paragraph: str, width: int) -> str:
    """Running text and lists are made to fit. Code and tables stay as they are."""
    if max(map(len, paragraph.split("\n"))) <= width or paragraph.startswith((" ", "|", "`" * 3)):
        return paragraph
    items = (" ".join(item.split()) for item in re.split(r"\n(?=- )", paragraph))
    return "\n".join(filled(item, width, rest="  " * item.startswith("- ")) for item in items)
