"""The rewrites whose gain depends on the host, in the order in which `tune` tries them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.devices.bypass_onednn import BypassOnednn
from graphrewrite.passes.fusion.fuse_rnns import FuseRnns
from graphrewrite.passes.lowering.raise_tf1_conds import RaiseTf1Conds
from graphrewrite.passes.motion.skip_padding import SkipPadding
from graphrewrite.passes.precision.convert_precision import ConvertPrecision
from graphrewrite.passes.precision.quantize import Quantize
from graphrewrite.passes.presets.serve import Serve
from graphrewrite.passes.stablehlo.open_xla_modules import OpenXlaModules
from graphrewrite.passes.weights.store_weights import StoreWeights
from graphrewrite.passes.xla.compile_with_xla import CompileWithoutTrial
from graphrewrite.pipeline.base import Pass, Step
from graphrewrite.pipeline.report import Report

# The passes of `serve` that can lose. Each is left out once, if it changed the model.
_OPTIONAL = (
    "store_weights",  # oneDNN reorders a constant filter only once.
    "fuse_rnns",
    "skip_padding",
    "simplify_convs",
    "fuse_attention",
    "simplify_layer_norms",
    "sink_tiles",
    "hoist_slices",
    "fuse_embeddings",
    "simplify_prelus",
    "simplify_gelus",
    "fold_input_norms",
)
# These add ops that XLA does not compile, such as BlockLSTMV2 and Where.
_SPLITTING_REGIONS = ("fuse_rnns", "skip_padding")
_SLOW_IN_XLA = ("DepthwiseConv2dNative",)
_TF1_GRAPHS = "graphs with TF1 control flow"
_MAX_UNROLLED = 2000  # Nodes. XLA takes minutes to compile a long unrolled layer.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One answer to every choice."""

    opens_modules: bool = False
    device: str | None = "CPU"
    left_out: frozenset[str] = frozenset()
    added: tuple[Pass, ...] = ()  # They run while the weights are still constant.
    lowering: Literal["bfloat16", "onednn", "xla"] | None = None  # Or the kernel for int8.
    keep: tuple[str, ...] = ()
    uses_xla: bool = False
    raises_conds: bool = False  # For XLA, which takes no TF1 conditional.
    bypasses_onednn: bool = False
    except_ops: tuple[str, ...] = ()
    regions: tuple[int, ...] = ()

    def steps(self) -> list[Step]:
        names = sorted(self.left_out | {StoreWeights.name} if self.added else self.left_out)
        steps: list[Step] = [OpenXlaModules()] if self.opens_modules else []
        steps += [Serve(device=self.device, without=names or ()), *self.added]
        if self.added and StoreWeights.name not in self.left_out:
            steps.append(StoreWeights())
        if self.lowering == "bfloat16":
            steps.append(ConvertPrecision(to=self.lowering, keep=[*self.keep] or ()))
        elif self.lowering:
            steps.append(Quantize(kernel=self.lowering, keep=[*self.keep] or ()))
        if self.uses_xla:
            steps += [RaiseTf1Conds(), Prune()] if self.raises_conds else []
            steps.append(
                CompileWithoutTrial(
                    except_ops=[*self.except_ops] or (),
                    regions=[*self.regions] or (),
                    form_clusters=False,
                )
            )
        return [*steps, BypassOnednn()] if self.bypasses_onednn else steps

    def without(self, *names: str) -> Plan:
        return replace(self, left_out=self.left_out.union(names))


def variations(
    best: Plan | None, reports: Mapping[Plan, Report], *, allow_xla: bool, has_modules: bool = False
) -> Iterator[Plan]:
    """The plans that differ from the best so far in one choice, or in two that only pay together.

    `reports` say what the plans that were applied did. A plan that was tried may come again.
    """
    if best is None:  # Until one works.
        yield from [Plan(opens_modules=True)] * has_modules
        yield from (Plan(), Plan(device=None), *[Plan(uses_xla=True)] * allow_xla)
        yield from (plan for each in [*reports] for plan in _with_one_less(each, reports[each]))
        return
    if best.regions:  # Any other choice would renumber them.
        yield from _other_regions(best, reports)
        return
    report = reports[best]
    if has_modules:
        yield Plan(opens_modules=not best.opens_modules)
    if allow_xla:
        yield from _with_xla(best, reports)
    if best.device:
        yield replace(best, uses_xla=False, raises_conds=False, except_ops=(), bypasses_onednn=True)
    yield from _with_one_less(best, report)
    if best.uses_xla:
        yield replace(best, uses_xla=False, raises_conds=False, except_ops=())
    if best.device is None:
        yield replace(best, device="CPU")
    elif not best.uses_xla:
        yield replace(best, device=None, left_out=best.left_out & {StoreWeights.name}, added=())
    if _changed(report, "fuse_attention") and not (best.added or _changed(report, "skip_padding")):
        yield replace(best, added=(SkipPadding(even_if_small=True),))
    if allow_xla:
        yield from _other_regions(best, reports)


def lowerings(best: Plan | None, *, allow_xla: bool) -> Iterator[Callable[[Sequence[str]], Plan]]:
    """The best plan in each lower precision, given what it keeps in float32.

    bfloat16 seldom needs a search of its layers, and int8 needs none unless it is faster still.
    """
    plan = replace(best or Plan(), regions=(), bypasses_onednn=False)
    plans = [replace(plan, lowering="bfloat16"), replace(plan, lowering="onednn", uses_xla=False)]
    if allow_xla:  # Without its padding, nearly every request would have a new shape.
        plans.append(replace(plan.without("skip_padding"), added=(), lowering="xla", uses_xla=True))
    return (functools.partial(_keeping, each) for each in plans)


def _keeping(plan: Plan, keep: Sequence[str]) -> Plan:
    return replace(plan, keep=tuple(keep))


def _with_one_less(plan: Plan, report: Report) -> Iterator[Plan]:
    return (plan.without(name) for name in _OPTIONAL if _changed(report, name))


def _with_xla(best: Plan, reports: Mapping[Plan, Report]) -> Iterator[Plan]:
    compiled, report = replace(best, uses_xla=True, bypasses_onednn=False), reports[best]
    yield compiled
    if compiled in reports and _count(reports[compiled], "compile_with_xla", _TF1_GRAPHS):
        yield (compiled := replace(compiled, raises_conds=True))
    if compiled in reports and _count(reports[compiled], "compile_with_xla", "depthwise layers"):
        yield replace(compiled, except_ops=_SLOW_IN_XLA)
    if _count(report, "fuse_rnns", "layers rolled up") and report.before.nodes > _MAX_UNROLLED:
        return
    if _changed(report, "fuse_rnns"):
        yield replace(compiled.without("fuse_rnns"), added=(FuseRnns(),))  # As a loop.
    splitting = (name for name in _SPLITTING_REGIONS if _changed(report, name))
    yield replace(compiled.without(*splitting), added=())


def _other_regions(best: Plan, reports: Mapping[Plan, Report]) -> Iterator[Plan]:
    """With one region more compiled, or one less."""
    whole = replace(best, uses_xla=True, regions=())
    count = _count(reports[whole], "compile_with_xla", "regions") if whole in reports else 0
    compiled = set(best.regions or range(count)) if best.uses_xla else set()
    for region in range(count):
        if 0 < len(regions := compiled ^ {region}) < count:
            yield replace(whole, regions=tuple(sorted(regions)))


def _changed(report: Report, name: str) -> bool:
    return any(each.changed for each in report.passes if each.name == name)


def _count(report: Report, name: str, key: str) -> int:
    return sum(each.counts.get(key, 0) for each in report.passes if each.name == name)
