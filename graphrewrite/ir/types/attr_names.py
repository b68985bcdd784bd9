"""The names of the attributes that TensorFlow gives a meaning outside any OpDef."""

from __future__ import annotations

ASSIGNED_DEVICE = "_mlir_assigned_device"
TPU_REPLICATE = "_tpu_replicate"
COLOCATION = "_class"

LOWERED = "_lower_using_switch_merge"  # TensorFlow turns the node into Switch and Merge nodes.
READ_ONLY_INPUTS = "_read_only_resource_inputs"

INPUT_SHAPES = "_input_shapes"
CLUSTER = "_graphrewrite_xla_cluster"

API_IMPLEMENTS = "api_implements"

KEPT_BY_GRAPPLER = "_grappler_do_not_remove"

CLUSTER_ATTRS = (TPU_REPLICATE, "_xla_outside_compilation", "_XlaScope", "_XlaCompile")

GRADIENT_OP_TYPE = "_gradient_op_type"

MUST_COMPILE = "_XlaMustCompile"
