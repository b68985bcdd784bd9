from . import formulas, ops, passes
from .analysis.algebra.formulas import Match
from .analysis.aliases import Aliases
from .analysis.shapes.axes import Axes
from .api.bench import bench
from .api.check import Check, check
from .api.convert import convert
from .api.diff import diff
from .api.draw import draw
from .api.inspect import inspect
from .api.profile import profile
from .api.reduce import Reduction, reduce
from .api.rewrite import rewrite, run
from .api.tune import tune
from .api.verify import verify
from .errors import Declined, EditError, Error, ModelError, ModelWarning, PassError, UsageError
from .execution.observing.observe import observe
from .ir.core.builder import Builder
from .ir.core.calls import Call, CallKind
from .ir.core.dims import Dim
from .ir.core.function import Function
from .ir.core.graph import Graph
from .ir.core.linear import Linear
from .ir.core.node import Node
from .ir.core.traversal import ancestors
from .ir.core.value import Value
from .ir.model import Model
from .ir.query.check import Problem
from .ir.types.attrs import FunctionRef
from .ir.types.devices import parse_device_type
from .ir.types.dtypes import DType
from .ir.types.shapes import Shape
from .ir.types.tensors import Tensor
from .loaders.loading import from_proto, load
from .loaders.objects import from_object
from .pipeline.base import GraphPass, Guarantee, ModelPass, Preset, UntilStable
from .pipeline.context import Context
from .pipeline.report import Report
from .pipeline.rules import Rules, rule
from .pipeline.siblings import siblings
from .targets.conversion import Conversion
from .verification.results import Verification
from .writers.next_version import save_next_version
from .writers.saving import save

__version__: str

__all__ = [
    "Aliases",
    "Axes",
    "Builder",
    "Call",
    "CallKind",
    "Check",
    "Context",
    "Conversion",
    "DType",
    "Declined",
    "Dim",
    "EditError",
    "Error",
    "Function",
    "FunctionRef",
    "Graph",
    "GraphPass",
    "Guarantee",
    "Linear",
    "Match",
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
    "formulas",
    "from_object",
    "from_proto",
    "inspect",
    "load",
    "observe",
    "ops",
    "parse_device_type",
    "passes",
    "profile",
    "reduce",
    "rewrite",
    "rule",
    "run",
    "save",
    "save_next_version",
    "siblings",
    "tune",
    "verify",
]
