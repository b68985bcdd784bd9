"""For edits after which a request may still fit its signature, and yet fail."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.model import Model
from graphrewrite.ir.saved_model.files import read_side_file
from graphrewrite.ir.saved_model.warmup import WARMUP_FILE, check_warmup
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.signature_changes import follow_signatures

PassT = TypeVar("PassT")


def retries_warmup(
    run: Callable[[PassT, Model, Context], None],
) -> Callable[[PassT, Model, Context], None]:
    """Wraps the `run` of a pass, so that only the requests that work afterwards are kept."""

    @functools.wraps(run)
    def run_and_retry(self: PassT, model: Model, ctx: Context) -> None:
        before = served_signatures(model)
        # A file that was damaged or did not fit is left for the check to report.
        if "serve" not in model.tags or any(p.severity == "error" for p in check_warmup(model)):
            return run(self, model, ctx)
        run(self, model, ctx)
        if read_side_file(model, WARMUP_FILE):
            # Slow to import, and listing the passes imports this module.
            from graphrewrite.transforms.warmup.run_requests import drop_failing_requests

            follow_signatures(ctx, before)
            now = served_signatures(model)
            # An edit that shows in no signature may have reached any.
            drop_failing_requests([key for key in now if now[key] != before.get(key)] or now, ctx)
        return None

    return run_and_retry
