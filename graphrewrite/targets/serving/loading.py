"""What keeps the server from loading a model, or fails every request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.xla_use import XLA_FLAG, is_compiled_call
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.traversal import ancestors
from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import Problem
from graphrewrite.ir.query.node_facts import is_registered
from graphrewrite.ir.saved_model import warmup
from graphrewrite.targets.hosts import obstacles_on_host
from graphrewrite.targets.obstacles import CallPaths, Obstacle
from graphrewrite.targets.serving.linked_ops import PYTHON_OPS, is_core_op, is_extra_op
from graphrewrite.transforms.warmup.run_requests import try_requests

_BAD_WARMUP = "the server loads the model only with --enable_model_warmup=false"
_CONSEQUENCES = {
    "outside_file": (
        "the server needs a file from outside the model, at the same path",
        "bundle_assets(folder='FOLDER')",
    ),
    "unrestored_state": ("the server does not restore all variables", "repair_variables"),
    "warmup": (f"with this warm-up file, {_BAD_WARMUP}", "add_warmup"),
}
"""What a problem of some kind means for the server, and the fix."""


def loading_obstacles(model: Model, problems: Sequence[Problem]) -> Iterator[Obstacle]:
    """`problems` are those of a plain check."""
    yield from _of_export(model)
    for problem in problems:
        is_fatal = problem.severity == "error" or problem.kind == "outside_file"
        if is_fatal and problem.kind in _CONSEQUENCES:
            message, fix = _CONSEQUENCES[problem.kind]
            yield Obstacle(message=message, fix=fix, function=problem.function, node=problem.node)
    yield from _of_nodes(model)
    if not any(problem.severity == "error" for problem in problems):
        yield from _of_warmup(model)


def _of_export(model: Model) -> Iterator[Obstacle]:
    if model.kind != "saved_model":
        message = "the server loads only a SavedModel; rewrite with --output_format=saved_model"
        yield Obstacle(message=message)
        return
    if set(model.tags) != {"serve"}:
        tags = ",".join(sorted(model.tags))
        flag = f", unless it is started with --saved_model_tags={tags}" if tags else ""
        message = f"the server looks for exactly the tag 'serve'{flag}"
        yield Obstacle(message=message, fix="set_tags(tags=['serve'])")
    if not model.signatures:
        yield Obstacle(message="there is no signature to call", fix="add_signature")
    elif (default := warmup.DEFAULT_SIGNATURE) not in model.signatures:
        yield Obstacle(
            severity="warning",
            message=f"without '{default}', every request has to name its signature",
            fix=f"rename_signatures(mapping={ {next(iter(model.signatures)): default} })",
        )


def _of_nodes(model: Model) -> Iterator[Obstacle]:
    tensors = (t for signature in model.signatures.values() for t in signature.outputs.values())
    roots = [*(v.node for t in tensors for v in t.values), *(v.node for v in model.outputs)]
    roots += model.initializers
    scope, running = Scope(model, roots), CallPaths(model, ancestors(roots), device_type="CPU")
    runs = set(running.nodes)
    for node in running.nodes:
        if is_compiled_call(node) and scope.can_run(node):
            message = f"it needs XLA, which the server has only with {XLA_FLAG}"
            fix = "strip_xla" if _has_kernels(node) else "open_xla_modules,strip_xla"
            yield running.obstacle(node, message, fix)
    # A session needs a kernel for each node of the top graph, whether it runs or not.
    placed, judged = CallPaths(model, model.graph, device_type="CPU"), set()
    for node in placed.nodes:
        if reason := _why_not_linked(node):
            yield placed.obstacle(node, reason, "" if node in runs else "serve")
        if reason or is_extra_op(node.op):
            judged.add((node.graph.name, node.name))
    for obstacle in obstacles_on_host(model, "CPU"):
        if obstacle.fix or (obstacle.function, obstacle.node) not in judged:
            yield obstacle


def _has_kernels(node: Node) -> bool:
    """Whether there are ops behind a compiled call, and not a program that only XLA reads."""
    call = Call.of(node)
    inside = Scope(node.graph.model, (), functions=call.functions).nodes if call else [node]
    return not any(each.op.startswith("Xla") for each in inside)


def _why_not_linked(node: Node) -> str | None:
    if node.op in PYTHON_OPS:
        return f"{node.op} calls Python, which the server does not have"
    if node.op in node.graph.model.functions or is_extra_op(node.op):
        return None
    if is_registered(node) and is_core_op(node.op):
        return None
    return f"a stock server does not have the op {node.op}; build one that links it"


def _of_warmup(model: Model) -> Iterator[Obstacle]:
    """Runs the Predict requests, which fit their signatures and may still fail."""
    parts = (part for log in warmup.stored_logs(model) for part in warmup.requests_of(log))
    if requests := dict(enumerate(request for request, api in parts if not api)):
        failed, untried = try_requests(model, requests)
        for error in dict.fromkeys(failed.values()):
            message = f"a warm-up request fails, so {_BAD_WARMUP}: {error}"
            yield Obstacle(message=message, fix="add_warmup")
        for reason in dict.fromkeys(untried.values()):
            message = f"the warm-up requests could not be tried: {reason}"
            yield Obstacle(severity="warning", message=message)
