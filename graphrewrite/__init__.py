"""Rewrite TensorFlow GraphDefs and SavedModels without the code that made them."""

from typing import TYPE_CHECKING

from graphrewrite import passes
from graphrewrite.api import rewrite, run
from graphrewrite.errors import EditError, Error, ModelError, PassError, UsageError
from graphrewrite.ir.attrs import FunctionRef
from graphrewrite.ir.calls import Call
from graphrewrite.ir.check import Problem
from graphrewrite.ir.dtypes import DType, Shape
from graphrewrite.ir.function import Function
from graphrewrite.ir.graph import Graph
from graphrewrite.ir.model import Model
from graphrewrite.ir.node import Node
from graphrewrite.ir.tensors import Tensor
from graphrewrite.ir.value import Value
from graphrewrite.loaders.loading import from_proto, load
from graphrewrite.pipeline.context import Context
from graphrewrite.pipeline.passes import GraphPass, ModelPass
from graphrewrite.pipeline.report import Report
from graphrewrite.pipeline.rules import Rules, rule
from graphrewrite.verification.results import Verification
from graphrewrite.writers.saving import save

if TYPE_CHECKING:
    from graphrewrite.verification.verifier import verify
else:

    def __getattr__(name):
        # Most rewrites never verify, and should not wait for its many modules.
        if name != "verify":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from graphrewrite.verification.verifier import verify

        return verify


__version__ = "0.1.0"

__all__ = [
    "Call",
    "Context",
    "DType",
    "EditError",
    "Error",
    "Function",
    "FunctionRef",
    "Graph",
    "GraphPass",
    "Model",
    "ModelError",
    "ModelPass",
    "Node",
    "PassError",
    "Problem",
    "Report",
    "Rules",
    "Shape",
    "Tensor",
    "UsageError",
    "Value",
    "Verification",
    "from_proto",
    "load",
    "passes",
    "rewrite",
    "rule",
    "run",
    "save",
    "verify",
]
