"""`check --target=serving`."""

from __future__ import annotations

from collections.abc import Sequence

from graphrewrite.ir.model import Model
from graphrewrite.ir.query.check import Problem
from graphrewrite.targets.obstacles import Obstacle
from graphrewrite.targets.serving.linked_ops import is_extra_op
from graphrewrite.targets.serving.loading import loading_obstacles
from graphrewrite.targets.serving.requests import request_obstacles


def check_serving(
    model: Model, problems: Sequence[Problem]
) -> tuple[tuple[Problem, ...], list[Obstacle]]:
    """Those problems of a plain check that the server has too, and its own obstacles."""
    linked = {(g.name, node.name) for g in model.graphs for node in g if is_extra_op(node.op)}
    shared = tuple(
        problem
        for problem in problems
        if problem.kind != "unregistered_op" or (problem.function, problem.node) not in linked
    )
    return shared, [*loading_obstacles(model, problems), *request_obstacles(model)]
