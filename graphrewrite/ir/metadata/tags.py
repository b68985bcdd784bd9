"""The tags by which loaders choose a MetaGraph."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.errors import UsageError
from graphrewrite.ir.core.module import Module
from graphrewrite.ir.metadata.name_table import editing_metadata


def set_tags(model: Module, tags: Sequence[str]) -> None:
    if model.kind == "graph_def":
        raise UsageError(
            "A GraphDef has no tags. With --output_format=saved_model it gets the tag 'serve'; "
            "for others, run set_tags on that result."
        )
    if set(tags) == set(model.tags):
        return
    others = model._message.meta_graphs if model.kind == "saved_model" else ()
    if any(set(other.meta_info_def.tags) == set(tags) for other in others):
        raise UsageError(f"Another MetaGraph of the file has the tags '{','.join(tags)}'.")
    with editing_metadata(model) as meta:
        meta.meta_info_def.tags[:] = dict.fromkeys(tags)
