"""Whether a server needs XLA for a model."""

from __future__ import annotations

from graphrewrite.execution.staging.scope import Scope
from graphrewrite.ir.core.calls import Call
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.ir.types.attr_names import MUST_COMPILE

XLA_FLAG = "--xla_cpu_compilation_enabled=true"
"""Without it, TensorFlow Serving fails each request that reaches XLA, on any device."""

_XLA_OPS = ("XlaCallModule", "XlaLaunch", "XlaLaunchV2")


def is_compiled_call(node: Node) -> bool:
    """Whether running the node starts XLA's compiler. A mere hint falls back on kernels."""
    functions = call.functions if (call := Call.of(node)) else []
    marks = (node.attrs, *(function.attrs for function in functions))
    return node.op in _XLA_OPS or any(attrs.get(MUST_COMPILE) for attrs in marks)


def serves_with_xla(model: Model) -> bool:
    """Whether a signature or an initializer can reach such a node."""
    tensors = (t for signature in model.signatures.values() for t in signature.outputs.values())
    scope = Scope(model, [*(v.node for t in tensors for v in t.values), *model.initializers])
    return any(is_compiled_call(node) and scope.can_run(node) for node in scope.nodes)
