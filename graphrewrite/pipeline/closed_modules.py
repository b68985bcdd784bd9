"""Says when a pipeline could not see most of a model, because JAX exported it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphrewrite.ir.model import Model
from graphrewrite.pipeline.report import PassReport


def closed_module_warnings(model: Model, reports: Sequence[PassReport]) -> Iterator[str]:
    """Only the passes that may round differently work on layers."""
    if any(report.name == "open_xla_modules" for report in reports):
        return
    if any(report.guarantee in ("inference", "approximate") for report in reports) and any(
        node for graph in model.graphs for node in graph.find("XlaCallModule")
    ):
        yield "No pass can see inside an XlaCallModule. Begin the pipeline with open_xla_modules."
