"""Translates the warm-up requests of signatures whose inputs an edit has replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from graphrewrite import Model, Tensor
from graphrewrite.ir.saved_model import warmup
from graphrewrite.ir.saved_model.files import write_side_file
from graphrewrite.runtime.schema import Proto

Translation: TypeAlias = Callable[[dict[str, Tensor]], dict[str, Tensor]]
"""Gives the new inputs for the old ones. Raises ValueError if there are none."""


def translate_requests(
    model: Model, before: warmup.Signatures, translations: Mapping[str | None, Translation]
) -> None:
    """Rewrites the requests to some signatures, which had the inputs of `before`.

    A Classify or Regress request becomes a Predict request. One that cannot be translated is left
    for the runner, which drops it with a warning.
    """
    try:
        logs = warmup.stored_logs(model)
    except ValueError:  # The check reports a damaged file.
        return
    translated: list[Proto] = []
    for log in logs:
        keys = [warmup.signature_of(request) for request, _ in warmup.requests_of(log)]
        if warmup.why_misfit(log, before) or translations.keys().isdisjoint(keys):
            translated.append(log)
            continue
        try:
            translated += list(_as_predict(log, translations))
        except ValueError:
            translated.append(log)
    if translated != logs:
        contents = warmup.serialize_logs(translated[: max(warmup.MAX_REQUESTS, len(logs))])
        write_side_file(model, warmup.WARMUP_FILE, contents)


def _as_predict(log: Proto, translations: Mapping[str | None, Translation]) -> Iterator[Proto]:
    whole = getattr(log, log.WhichOneof("kind")).request
    for request, api in warmup.requests_of(log):
        key = warmup.signature_of(request)
        inputs = {"inputs": _examples(whole.input)} if api else warmup.inputs_of(request)
        new = warmup.predict_log(key, translations.get(key, dict)(inputs))
        new.predict_log.request.model_spec.CopyFrom(request.model_spec)
        new.predict_log.request.output_filter.extend(() if api else request.output_filter)
        yield new


def _examples(given: Proto) -> Tensor:
    """The server joins the context to each example, whose own features then win."""
    if not (kind := given.WhichOneof("kind")):
        raise ValueError("the request has no examples")
    listed = getattr(given, kind)
    return Tensor(np.array([listed.context + example for example in listed.examples], object))
