"""The names of the attributes that TensorFlow interprets although no OpDef declares them."""

from __future__ import annotations

ASSIGNED_DEVICE = "_mlir_assigned_device"
TPU_REPLICATE = "_tpu_replicate"
COLOCATION = "_class"

READ_ONLY_INPUTS = "_read_only_resource_inputs"

INPUT_SHAPES = "_input_shapes"
OUTLINED = "_graphrewrite_outlined"  # On a call of nodes that the writer took from the top graph.
CLUSTER = "_graphrewrite_xla_cluster"

NO_INLINE = "_noinline"
IMPLEMENTS = "_implements"  # Converters replace such a function with an op of their own.
API_IMPLEMENTS = "api_implements"
API_PREFERRED_DEVICE = "api_preferred_device"
GRADIENT_HALVES = ("forward_function_name", "backward_function_name")
"""The backward and the forward function of a gradient name each other in these."""

KEPT_BY_GRAPPLER = "_grappler_do_not_remove"

OUTPUT_SHAPES = "_output_shapes"

CLUSTER_ATTRS = (
    *(TPU_REPLICATE, "_replication_info", "_xla_outside_compilation", "_xla_compile_device_type"),
    *("_xla_compile_id", "_XlaScope", "_XlaCompile", "_XlaSeparateCompiledGradients"),
)
"""These put a node into a cluster for a compiler. A node that replaces it must carry them too."""

ANNOTATIONS = frozenset(
    {OUTPUT_SHAPES, COLOCATION, ASSIGNED_DEVICE}
    # Tracing leaves these, and nothing reads them after the export.
    | {"_has_manual_control_dependencies", "_acd_function_control_output"}
)
"""The underscore attributes that do not change what a node computes."""

GRADIENT_OP_TYPE = "_gradient_op_type"

MUST_COMPILE = "_XlaMustCompile"
