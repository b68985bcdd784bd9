from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graphrewrite import Context, Guarantee, Model, ModelPass, UsageError
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.saved_model.files import read_side_file, write_side_file


@dataclass(frozen=True, kw_only=True)
class AddWarmup(ModelPass):
    """Writes the requests that TensorFlow Serving runs while it loads the model.

    They move the cost of optimizing the graph from the first real request to the load. The file is
    `assets.extra/tf_serving_warmup_requests`, and replaces any that is there. Each request is first
    run in a separate process, since the server does not load a model whose warm-up fails. A model
    with custom ops, or one that touches files outside its folder, is not run: it needs `feeds` for
    all inputs, and gets a warning.

    Without `feeds`, each signature gets requests with generated inputs. A signature that changes
    the model's state is left out, unless `signatures` names it or it is given feeds.

    Options:
        feeds: The requests: a file in a format of `verify --feeds`, a dict from input keys to
            values, or a list of such dicts. Inputs that they leave out are generated.
        signatures: The signatures to warm up. By default, all that `feeds` fit.
        batch_sizes: A signature without feeds gets one request for each.
    """

    guarantee: ClassVar[Guarantee] = "edit"

    feeds: str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    signatures: Sequence[str] | None = None
    batch_sizes: Sequence[int] = (1,)

    def run(self, model: Model, ctx: Context) -> None:
        # Slow to import, and listing the passes imports this module.
        from graphrewrite.passes.serving._warmup_calls import completed_calls, wanted_calls

        if model.kind != "saved_model":
            raise UsageError("Only a SavedModel has a warm-up file. Write the model as one first.")
        if not self.batch_sizes or min(self.batch_sizes) < 1:
            raise UsageError(f"batch_sizes must be positive numbers, not {self.batch_sizes}.")
        calls = wanted_calls(model, self.feeds, self.signatures, self.batch_sizes, ctx)
        if len(calls) > warmup.MAX_REQUESTS:
            raise UsageError(
                f"There are {len(calls):,} requests, and TensorFlow Serving takes at most "
                f"{warmup.MAX_REQUESTS:,}."
            )
        if not calls:
            ctx.warn("No signature can be warmed up, so no warm-up file is written.")
            return
        data = warmup.serialize_logs(call.log() for call in completed_calls(model, calls, ctx))
        if data != read_side_file(model, warmup.WARMUP_FILE):
            write_side_file(model, warmup.WARMUP_FILE, data)
            ctx.count("requests", len(calls))
