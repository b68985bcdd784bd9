from . import passes
from .api import rewrite, run
from .errors import EditError, Error, ModelError, PassError, UsageError
from .ir.core.calls import Call, CallKind
from .ir.core.function import Function
from .ir.core.graph import Graph
from .ir.core.node import Node
from .ir.core.value import Value
from .ir.model import Model
from .ir.query.check import Problem
from .ir.types.attrs import FunctionRef
from .ir.types.dtypes import DType
from .ir.types.shapes import Shape
from .ir.types.tensors import Tensor
from .loaders.loading import from_proto, load
from .pipeline.base import GraphPass, ModelPass
from .pipeline.context import Context
from .pipeline.report import Report
from .pipeline.rules import Rules, rule
from .verification.results import Verification
from .verification.verifier import verify
from .writers.saving import save

__version__: str

__all__ = [
    "Call",
    "CallKind",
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
