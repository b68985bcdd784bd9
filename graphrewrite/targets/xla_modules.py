"""What stops the program of an XlaCallModule on a host."""

from __future__ import annotations

from collections.abc import Iterator

from graphrewrite.ir.core.node import Node
from graphrewrite.runtime.stablehlo import artifacts
from graphrewrite.targets.obstacles import CallPaths, Obstacle
from graphrewrite.views.xla_programs import XlaProgram, describe_program

_PLATFORMS = {"CPU": {"CPU"}, "GPU": {"CUDA", "ROCM"}}
_OPEN = "open_xla_modules"


def program_obstacles(node: Node, device_type: str, paths: CallPaths) -> Iterator[Obstacle]:
    if node.op != "XlaCallModule" or not node.is_well_formed:
        return
    program, (stablehlo, version) = describe_program(node), artifacts.newest_versions()
    if program.platforms and _PLATFORMS[device_type].isdisjoint(program.platforms):
        message = f"its program runs only on {', '.join(program.platforms)}"
        # A GPU's host has a CPU too, but the placer does not know that the node needs it.
        is_pinned = "CPU" in program.platforms and "CPU" in node.requested_device.upper()
        yield paths.obstacle(node, message, _OPEN, "warning" if is_pinned else "error")
    if program.version > version:
        message = f"it has version {program.version}, and this TensorFlow runs up to {version}"
        yield paths.obstacle(node, message, _OPEN)
    elif program.ops is None and not _is_only_unprintable(node, program, stablehlo):
        written = program.stablehlo_version or "of no known version"
        message = (
            f"this TensorFlow, with StableHLO {stablehlo}, cannot read its program ({written})"
        )
        yield paths.obstacle(node, message, _OPEN)
    for target in artifacts.foreign_calls(program.ops or ()):
        message = f"its program calls {target}, which TensorFlow may not have"
        yield paths.obstacle(node, message, severity="warning")


def _is_only_unprintable(node: Node, program: XlaProgram, stablehlo: str) -> bool:
    """The op reads Shardy's annotations, and the function that lists a program does not."""
    written, module = (
        program.stablehlo_version,
        node.attrs["module"].encode(errors="surrogateescape"),
    )
    is_known = written and artifacts.as_numbers(written) <= artifacts.as_numbers(stablehlo)
    return bool(is_known) and artifacts.uses_shardy(module)
