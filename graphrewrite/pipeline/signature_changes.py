"""What a change of signatures means for a model's callers, whichever pass made it."""

from __future__ import annotations

from graphrewrite.ir.metadata.signatures import served_signatures
from graphrewrite.ir.saved_model.serving_apis import EXAMPLE_APIS, offers
from graphrewrite.ir.saved_model.warmup import DEFAULT_SIGNATURE, Signatures, update_warmup
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.keras_endpoints import follow_endpoints


def follow_signatures(ctx: Context, before: Signatures) -> None:
    """Keeps Keras's endpoints and the warm-up file in step, and warns of requests that now fail."""
    if served_signatures(ctx.model) == before:
        return
    follow_endpoints(ctx, before)
    now = served_signatures(ctx.model)
    if warning := update_warmup(ctx.model, before):
        ctx.warn(warning)
    if DEFAULT_SIGNATURE in before and DEFAULT_SIGNATURE not in now:
        ctx.warn(f"Without '{DEFAULT_SIGNATURE}', every request has to name its signature.")
    for key in (key for key in before if key in now):
        for api in EXAMPLE_APIS.values():
            if offers(before[key], api) and not offers(now[key], api):
                ctx.warn(
                    f"The signature '{key}' no longer has the keys that the {api} call of "
                    "TensorFlow Serving needs. Call it with Predict."
                )
