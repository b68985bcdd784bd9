from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, UsageError
from graphrewrite.ir.metadata.tags import set_tags
from graphrewrite.loaders.loading import split_names


@dataclass(frozen=True, kw_only=True)
class SetTags(ModelPass):
    """Gives the MetaGraph other tags, or its first.

    TF Serving loads the MetaGraph whose tags are exactly `serve`, unless its flag
    `--saved_model_tags` names others. The other MetaGraphs of a file keep theirs.

    Options:
        tags: All of them, as in `['serve']` or `'serve,gpu'`.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    tags: str | Sequence[str]

    def __post_init__(self) -> None:
        if not (names := split_names(self.tags)):
            raise UsageError("set_tags needs at least one tag, such as 'serve'.")
        if any("," in name for name in names):
            raise UsageError("A tag cannot hold a comma, which loaders take for a separator.")

    def run(self, model: Model, ctx: Context) -> None:
        set_tags(model, split_names(self.tags))
