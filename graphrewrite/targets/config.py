"""A recipe as the `conversion` of a pipeline configuration, and back."""

from __future__ import annotations

from typing import Any

from graphrewrite.errors import UsageError, suggestion
from graphrewrite.runtime.schema import Proto
from graphrewrite.runtime.worker.quantizing import Method
from graphrewrite.targets.converters import Converter
from graphrewrite.targets.quantization import Recipe


def fields_of(recipe: Recipe, converter: Converter, signature: str | None) -> dict[str, Any]:
    return {
        "target": converter.name,
        "signature": signature,
        "without": recipe.without,
        "quantize": recipe.method and recipe.method.value,
        "keep": recipe.keep,
    }


def recipe_in(conversion: Proto, converter: Converter) -> Recipe:
    if conversion.target not in ("", converter.name):
        raise UsageError(
            f"The configuration is for {conversion.target}, but the output is for {converter.name}."
        )
    methods = {method.value: method for method in Method}
    if (name := conversion.quantize) and name not in methods:
        raise UsageError(f"There is no way to quantize named {name!r}.{suggestion(name, methods)}")
    return Recipe(
        without=tuple(conversion.without), method=methods.get(name), keep=tuple(conversion.keep)
    )
