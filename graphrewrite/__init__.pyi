from . import passes
from .api import rewrite, run
from .commands.measuring import bench, profile, tune
from .commands.viewing import diff, draw, inspect
from .errors import EditError, Error, ModelError, ModelWarning, PassError, UsageError
from .execution.observing.observe import observe
from .ir.core.builder import Builder
from .ir.core.calls import Call, CallKind
from .ir.core.function import Function
from .ir.core.graph import Graph
from .ir.core.node import Node
from .ir.core.traversal import ancestors
from .ir.core.value import Value
from .ir.model import Model
from .ir.query.check import Problem
from .ir.types.attrs import FunctionRef
from .ir.types.dtypes import DType
from .ir.types.shapes import Shape
from .ir.types.tensors import Tensor
from .loaders.loading import from_proto, load
from .loaders.objects import from_object
from .pipeline.base import GraphPass, ModelPass, Preset, UntilStable
from .pipeline.context import Context
from .pipeline.report import Report
from .pipeline.rules import Rules, rule
from .reduction.reduce import Reduction, reduce
from .targets.check import Check, check
from .targets.convert import Conversion, convert
from .verification.results import Verification
from .verification.verifier import verify
from .writers.saving import save

__version__: str

__all__ = [
    "Builder",
    "Call",
    "CallKind",
    "Check",
    "Context",
    "Conversion",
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
    "ModelWarning",
    "Node",
    "PassError",
    "Preset",
    "Problem",
    "Reduction",
    "Report",
    "Rules",
    "Shape",
    "Tensor",
    "UntilStable",
    "UsageError",
    "Value",
    "Verification",
    "ancestors",
    "bench",
    "check",
    "convert",
    "diff",
    "draw",
    "from_object",
    "from_proto",
    "inspect",
    "load",
    "observe",
    "passes",
    "profile",
    "reduce",
    "rewrite",
    "rule",
    "run",
    "save",
    "tune",
    "verify",
]
