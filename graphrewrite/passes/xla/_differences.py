"""Ops to which XLA gives another meaning than their ordinary kernels do."""

from __future__ import annotations

from graphrewrite import Node


def difference(node: Node) -> str | None:
    """What may change for `node` once XLA no longer compiles it."""
    match node:
        case Node("Gather" | "GatherV2" | "ResourceGather", [_, indices, *_]) | Node(
            "GatherNd" | "ResourceGatherNd", [_, indices]
        ) if not indices.constant:
            return "XLA clamps the indices of a gather; without it, one that is out of range fails"
        case Node("Cast", [x]) if not x.constant and _truncates(node):
            return (
                "XLA saturates a cast from floats to integers; without it, NaN and values that "
                "are out of range give other numbers"
            )
        case Node("Slice", [_, begin, _]) if not begin.constant:
            return "XLA moves a slice into range; without it, one that is out of range fails"
        case Node("ScatterNd", [indices, *_]) | Node(
            "TensorScatterUpdate" | "TensorScatterAdd" | "UnsortedSegmentSum", [_, indices, _]
        ) if not indices.constant:
            return "XLA drops the updates of a scatter that are out of range; without it, they fail"
        case Node("Div" | "FloorDiv" | "TruncateDiv" | "Mod" | "FloorMod" | "TruncateMod", [_, y]):
            if y.dtype and y.dtype.is_integer and not y.constant:
                return "XLA allows an integer division by zero; without it, that fails"
        case Node("Assert" | "CheckNumerics"):
            return "XLA ignores assertions; without it they run, unless strip_debug_ops drops them"
    return None


def _truncates(cast: Node) -> bool:
    source, target = cast.inputs[0].dtype, cast.outputs[0].dtype
    return bool(source and source.is_floating and target and target.is_integer)
