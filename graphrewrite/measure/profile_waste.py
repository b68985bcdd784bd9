"""Names the work that a model wastes, by seeing what `serve` would remove."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from graphrewrite import ops
from graphrewrite.display import counted
from graphrewrite.execution.staging.copies import path_of
from graphrewrite.ir.model import Model
from graphrewrite.loaders.loading import load, load_options
from graphrewrite.measure.profile_results import Waste
from graphrewrite.pipeline.base import Pass, Step
from graphrewrite.pipeline.report import PassReport, Report
from graphrewrite.pipeline.runner import run_pipeline
from graphrewrite.runtime.worker.process import Worker
from graphrewrite.runtime.worker.sessions import Host

# What inlining and lowering put in front of the names that a model's author chose.
_ADDED_SCOPES = re.compile(
    r"^.*/(?:body|cond|then|else|branch\d+)/_\d+/|(?:Stateful)?PartitionedCall(?:_\d+)?/"
)
_FOLD = "fold_constants"
_WASTE_BY_PASS = {
    "hoist_slices": "Positions that are computed and never read",
    "skip_padding": "Layers that run on padding, where a batch has any",
    "sink_tiles": "Rows that are repeated and then computed alike",
    "fuse_rnns": "Recurrent layers that take many small kernels for each step",
    "fuse_embeddings": "Embedding lookups that could be fused",
    "fold_batch_norms": "Scales and shifts that could be part of the weights",
    "fold_input_norms": "Norms that could be part of the next layer's weights",
    "fold_fake_quants": "Weights that are quantized in each call",
}


def authors_name(name: str) -> str:
    """A node's name without the scopes of the calls and loops around it."""
    return _ADDED_SCOPES.sub("", name)


def find_waste(
    worker: Worker, model: Model, serve: Step, kernels: Collection[str]
) -> tuple[Waste, ...]:
    """`model` is on disk, and `kernels` are the names of the nodes that computed in a call."""
    report, folded = worker.ask(_serve, path_of(model), load_options(model), serve)
    changed = {each.name for each in report.passes if each.changed}
    found = {name: text for name, text in _WASTE_BY_PASS.items() if name in changed}
    # TensorFlow folds what it knows to be constant, so only what did run counts.
    ran = {authors_name(name) for name in kernels}
    if count := len(ran.intersection(map(authors_name, folded))):
        found[_FOLD] = f"Constants that are computed in each call, by {counted(count, 'node')}"
    return tuple(Waste(description=text, pass_name=name) for name, text in found.items())


def _serve(
    host: Host, source: str, opening: Mapping[str, Any], serve: Step
) -> tuple[Report, set[str]]:
    """Also gives the names of the nodes that were folded. It runs in the worker."""
    model = load(source, **opening)
    before: set[str] = set()
    folded: set[str] = set()

    def computing() -> Iterator[str]:
        nodes = (node for graph in model.graphs for node in graph)
        return (node.name for node in nodes if node.op not in ops.CONSTANTS)

    def before_pass(step: Pass) -> None:
        if step.name == _FOLD:
            before.clear()
            before.update(computing())

    def after_pass(step: Pass, report: PassReport) -> None:
        if step.name == _FOLD and report.changed:
            folded.update(before.difference(computing()))

    return run_pipeline(model, [serve], before_pass=before_pass, after_pass=after_pass), folded
