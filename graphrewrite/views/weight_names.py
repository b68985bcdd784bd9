"""The names by which users know the entries of a checkpoint."""

from __future__ import annotations

import re

from graphrewrite import ops
from graphrewrite.ir.model import Model
from graphrewrite.ir.object_graph import objects
from graphrewrite.ir.saved_model.resources import resource_id, restore_steps
from graphrewrite.ir.saved_model.restore_spec import VARIABLE_VALUE

_UNNAMED = re.compile(rf"(Variable(_\d+)?|{ops.ANONYMOUS_VARIABLE})?")


def weight_names(model: Model) -> dict[str, str]:
    """For each key, the variable's name, or the attributes that lead to one without a name."""
    names = {
        spec.name: resource_id(step.resource).name
        for steps in restore_steps(model).values()
        for step in steps
        if step.resource.op in ops.VARIABLES
        for spec in step.restored
    }
    if graph := objects.object_graph_of(model):
        for object_id, keys in objects.checkpoint_keys(model).items():
            if object_id < len(graph.nodes) and (key := keys.get("VARIABLE_VALUE")):
                names[key] = graph.nodes[object_id].variable.name
    # A TF1 saver's keys are names already.
    return {
        key: key.removesuffix(VARIABLE_VALUE) if _UNNAMED.fullmatch(name) else name
        for key, name in names.items()
        if key.endswith(VARIABLE_VALUE)
    }
