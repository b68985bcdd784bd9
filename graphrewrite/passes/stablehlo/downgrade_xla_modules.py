"""The pass that writes StableHLO programs for an older TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import (
    Context,
    Declined,
    EditError,
    Guarantee,
    Model,
    ModelError,
    ModelPass,
    Node,
    UsageError,
)
from graphrewrite.runtime.stablehlo import artifacts

# The newest StableHLO that each release reads, and the newest `version` of XlaCallModule it runs.
_RELEASES = {
    "2.15": ("0.14.0", 8),
    "2.16": ("0.17.0", 9),
    "2.17": ("1.0.0", 9),  # It reads 1.1 too, but cannot compile its batched gathers.
    "2.18": ("1.7.0", 9),
    "2.19": ("1.9.0", 9),
    "2.20": ("1.12.0", 10),
    "2.21": ("1.13.0", 10),
    "2.22": ("1.20.0", 10),
}
_FIRST_WITH_TOKENS, _FIRST_WITH_SHARDY = 9, 10


@dataclass(frozen=True, kw_only=True)
class DowngradeXlaModules(ModelPass):
    """Writes the programs that JAX exports for an older TensorFlow.

    An XlaCallModule runs only where its StableHLO version and its calling convention are known.
    This pass lowers both, and needs no JAX. The model stays closed. Composite ops become calls, and
    source locations go. If the older StableHLO lacks an op of a program, the model is refused and
    the op is named; `open_xla_modules` may still help.

    Options:
        tensorflow: The release that must run the model, from '2.15' to '2.22'.
    """

    guarantee: ClassVar[Guarantee] = "exact"
    tensorflow: str

    def __post_init__(self) -> None:
        if self._release not in _RELEASES:
            raise UsageError(
                f"tensorflow is one of {', '.join(_RELEASES)}, and not {self.tensorflow!r}."
            )

    @property
    def _release(self) -> str:
        return ".".join(str(self.tensorflow).split(".")[:2])

    def run(self, model: Model, ctx: Context) -> None:
        for node in (node for graph in model.graphs for node in graph.find("XlaCallModule")):
            try:
                _downgrade(node, *_RELEASES[self._release], ctx)
            except EditError as reason:
                place = f" in {node.graph.name}" if node.graph.name else ""
                raise ModelError(
                    f"The program of '{node.name}'{place} cannot be written for TensorFlow "
                    f"{self._release}: {reason}. open_xla_modules may do without it."
                ) from None


def _downgrade(node: Node, stablehlo: str, version: int, ctx: Context) -> None:
    ctx.require(node.is_well_formed, "the node is malformed")
    module = node.attrs["module"].encode(errors="surrogateescape")
    current = ctx.require(artifacts.stablehlo_version(module), "it is not versioned StableHLO")
    if node.attrs["version"] > max(known for _, known in _RELEASES.values()):
        raise Declined(f"its calling convention, version {node.attrs['version']}, is not known")
    if version < _FIRST_WITH_SHARDY <= node.attrs["version"] and node.attrs.get(
        "use_shardy_partitioner"
    ):
        is_partitioned = artifacts.list_program(module).is_partitioned
        ctx.require(not is_partitioned, "it is sharded for the Shardy partitioner")
    if version < _FIRST_WITH_TOKENS <= node.attrs["version"]:
        ctx.require(not artifacts.list_program(module).has_tokens, "it has ordered effects")
    if artifacts.as_numbers(current) > artifacts.as_numbers(stablehlo):
        node.attrs["module"] = artifacts.downgrade(module, stablehlo)
        ctx.count("programs")
        for target in artifacts.foreign_calls(artifacts.list_program(module).ops):
            ctx.warn(f"A program calls {target}, which the older TensorFlow may not have.")
    if version < _FIRST_WITH_SHARDY:
        node.attrs.pop("use_shardy_partitioner", None)
    if node.attrs["version"] > version:
        node.attrs["version"] = version
