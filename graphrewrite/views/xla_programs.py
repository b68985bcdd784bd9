"""What the XlaCallModules of a model hold."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from graphrewrite.errors import EditError
from graphrewrite.escaping import printable
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.model import Model
from graphrewrite.runtime.stablehlo import artifacts
from graphrewrite.views.words import PAGE_WIDTH


@dataclass(frozen=True, kw_only=True)
class XlaProgram:
    """The program of one XlaCallModule."""

    function: str
    node: str
    platforms: list[str]
    """Empty if it runs on any."""
    version: int
    """Of the XlaCallModule's calling convention."""
    stablehlo_version: str | None
    ops: dict[str, int] | None
    """None if the installed TensorFlow cannot print the program."""


def xla_programs(model: Model) -> list[XlaProgram]:
    """It imports TensorFlow if there is one."""
    nodes = (node for graph in model.graphs for node in graph.find("XlaCallModule"))
    return [describe_program(node) for node in nodes if node.is_well_formed]


def describe_program(node: Node) -> XlaProgram:
    module = node.attrs["module"].encode(errors="surrogateescape")
    is_anywhere = "platform" in node.attrs["disabled_checks"] and len(node.attrs["platforms"]) == 1
    return XlaProgram(
        function=node.graph.name,
        node=node.name,
        platforms=[] if is_anywhere else list(node.attrs["platforms"]),
        version=node.attrs["version"],
        stablehlo_version=artifacts.stablehlo_version(module),
        ops=_ops(module),
    )


def _ops(module: bytes) -> dict[str, int] | None:
    try:
        return artifacts.list_program(module).ops
    except EditError:
        return None


def program_heading(program: XlaProgram) -> str:
    platforms = ", ".join(program.platforms) or "any platform"
    stablehlo = f"StableHLO {program.stablehlo_version or 'of no known version'}"
    return f"{program.node} for {platforms}; version {program.version}, {stablehlo}"


def program_ops(program: XlaProgram) -> list[str]:
    if program.ops is None:
        return ["the installed TensorFlow cannot list its ops"]
    return [f"{name} {count:,}" for name, count in program.ops.items()]


def format_programs(programs: Iterable[XlaProgram]) -> str:
    lines = []
    for program in programs:
        lines.append(f"{program.function or 'top graph'}: {program_heading(program)}")
        text = ", ".join(op.replace(" ", "\N{NO-BREAK SPACE}") for op in program_ops(program))
        lines += textwrap.wrap(text, PAGE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(printable(line.replace("\N{NO-BREAK SPACE}", " ")) for line in lines)
