"""Turns a model back into a message, unless that would be broken."""

from __future__ import annotations

from graphrewrite.errors import ModelError
from graphrewrite.gc_pause import collector_paused
from graphrewrite.ir.core.module import Module, flush, is_modified
from graphrewrite.ir.query import check
from graphrewrite.ir.types.tensors import write_tensor
from graphrewrite.runtime.schema import MAX_MESSAGE_BYTES, Proto

TOO_LARGE = (
    "The graph would pass protobuf's limit of 2 GiB. Keep the weights in a checkpoint: write a "
    "SavedModel, and end the pipeline with store_weights."
)
_PROBLEMS_SHOWN = 5


def mark_failed(model: Module, reason: str) -> None:
    """Keeps a model that is half rewritten from ever being written."""
    model._failure = reason


def original_problems(model: Module) -> list[check.Problem]:
    """What the check finds in the model as it was before any edit."""
    return check.check_model(model._original())


@collector_paused()
def check_writable(model: Module) -> None:
    """Refuses a model that a pass failed on, or that edits broke."""
    if model._failure:
        raise ModelError(f"The model cannot be written, because {model._failure}")
    if problems := check.check_edits(model) if is_modified(model) else []:
        refuse_new_problems(problems, original_problems(model))


def refuse_new_problems(problems: list[check.Problem], old: list[check.Problem]) -> None:
    known = {(problem.kind, problem._origin) for problem in old}
    if new := [problem for problem in problems if (problem.kind, problem._origin) not in known]:
        listed = "".join(f"\n  {problem}" for problem in new[:_PROBLEMS_SHOWN])
        raise ModelError(f"The model would not work, so it is not written:{listed}")


def finished_message(model: Module) -> Proto:
    """The model's own message, up to date and checked. It is lent, not to be changed or kept."""
    check_writable(model)
    flush(model)
    lazy = [graph._lazy_values for graph in model.graphs]
    if sum(tensor.nbytes for values in lazy for tensor in values.values()) > MAX_MESSAGE_BYTES:
        raise ModelError(TOO_LARGE)
    for values in lazy:
        for node, tensor in list(values.items()):
            write_tensor(tensor, node._proto.attr["value"].tensor)
            del values[node]
    return model._message


def standalone_message(model: Module) -> Proto:
    if model._checkpoint.added:
        raise ModelError(
            "The model has new checkpoint entries, which a message cannot hold. Save it instead."
        )
    message = type(model._message)()
    message.CopyFrom(finished_message(model))
    return message
