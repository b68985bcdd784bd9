from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from graphrewrite import Guarantee, Preset, UntilStable, UsageError
from graphrewrite.errors import suggestion
from graphrewrite.ir.types.devices import parse_device_type
from graphrewrite.passes.cleanup.merge_duplicates import MergeDuplicates
from graphrewrite.passes.cleanup.prune import Prune
from graphrewrite.passes.cleanup.remove_identities import RemoveIdentities
from graphrewrite.passes.compatibility.lower_cudnn_rnns import LowerCudnnRnns
from graphrewrite.passes.compatibility.lower_grouped_convs import LowerGroupedConvs
from graphrewrite.passes.control_flow.fold_branches import FoldBranches
from graphrewrite.passes.control_flow.raise_tf1_loops import RaiseTf1Loops
from graphrewrite.passes.devices.fold_device_index import FoldDeviceIndex
from graphrewrite.passes.devices.move_channels_last import MoveChannelsLast
from graphrewrite.passes.devices.move_to_cpu import MoveToCpu
from graphrewrite.passes.folding.fold_batch_norms import FoldBatchNorms
from graphrewrite.passes.folding.fold_constants import FoldConstants
from graphrewrite.passes.folding.fold_fake_quants import FoldFakeQuants
from graphrewrite.passes.folding.fold_input_norms import FoldInputNorms
from graphrewrite.passes.folding.simplify_convs import SimplifyConvs
from graphrewrite.passes.folding.simplify_ops import SimplifyOps
from graphrewrite.passes.functions.inline_functions import InlineFunctions
from graphrewrite.passes.functions.select_implementations import SelectImplementations
from graphrewrite.passes.fusion.canonicalize import Canonicalize
from graphrewrite.passes.fusion.fuse_attention import FuseAttention
from graphrewrite.passes.fusion.fuse_embeddings import FuseEmbeddings
from graphrewrite.passes.fusion.fuse_rnns import FuseRnns
from graphrewrite.passes.fusion.merge_shapes import MergeShapes
from graphrewrite.passes.fusion.simplify_gelus import SimplifyGelus
from graphrewrite.passes.fusion.simplify_layer_norms import SimplifyLayerNorms
from graphrewrite.passes.fusion.simplify_prelus import SimplifyPrelus
from graphrewrite.passes.motion.hoist_slices import HoistSlices
from graphrewrite.passes.motion.sink_tiles import SinkTiles
from graphrewrite.passes.motion.skip_padding import SkipPadding
from graphrewrite.passes.presets._mention_xla import MentionXla
from graphrewrite.passes.weights.freeze_variables import FreezeVariables
from graphrewrite.passes.weights.store_weights import StoreWeights
from graphrewrite.pipeline.base import Pass, Step, passes_in

# oneDNN is faster with constant filters, and this many add only milliseconds to loading.
_CONSTANT_FILTER_BYTES = 2**22


@dataclass(frozen=True, kw_only=True)
class Serve(Preset):
    """The same signatures, loading and running faster. Run it before deploying.

    It drops what only training needs, freezes the weights, inlines calls, folds what is constant,
    and leaves the weights in the checkpoint. Tags, signatures, tensor names, tables, assets and the
    state that signatures write keep working in every loader, but only signatures and Keras's
    endpoints remain callable. Weights are folded, and lookups, recurrent layers and attention are
    fused, so rounding may differ.

    Options:
        device: The type, such as 'CPU', that the model will run on. With it, the alternatives for
            other devices go, as by `select_implementations` and `fold_device_index`. With 'CPU',
            nothing stays placed on a GPU, and convolutions get the layout and the shapes that
            suit a CPU.
        without: The names of passes to leave out, such as ['fuse_rnns'], for a host or a batch size
            on which they lose. `tune` finds out which those are.
    """

    guarantee: ClassVar[Guarantee] = "inference"
    device: str | None = None
    without: Sequence[str] = ()

    def steps(self) -> list[Step]:
        steps = self._all_steps()
        names = dict.fromkeys(each.name for each in passes_in(steps))
        for name in self.without:
            if name not in names:
                whole = replace(self, without=())
                raise UsageError(f"{whole} has no pass '{name}'.{suggestion(name, names)}")
        return [
            replace(step, passes=[each for each in step.passes if each.name not in self.without])
            if isinstance(step, UntilStable)
            else step
            for step in steps
            if step.name not in self.without
        ]

    def _all_steps(self) -> list[Step]:
        is_for_cpu = self.device is not None and parse_device_type(self.device) == "CPU"
        for_device: list[Pass] = []
        if self.device is not None:
            for_device += [
                SelectImplementations(device=self.device),
                FoldDeviceIndex(device=self.device),
            ]
        if is_for_cpu:
            for_device.append(LowerCudnnRnns())
        # A branch that folds away may have been all that wrote a variable.
        simplify: list[Pass] = [
            FreezeVariables(),
            *for_device,
            InlineFunctions(),
            *([MoveChannelsLast()] if is_for_cpu else []),
            LowerGroupedConvs(),
            RemoveIdentities(),
            FoldConstants(),
            FoldFakeQuants(),
            FoldBranches(),
            Prune(),
        ]
        # A weight that two signatures read can be folded once their nodes are merged. Merging reads
        # every weight, so it stays out of the first group, which may take several rounds.
        tighten: list[Pass] = [
            FoldBatchNorms(),
            SimplifyOps(),
            RemoveIdentities(),
            SinkTiles(),
            FuseEmbeddings(),
            MergeDuplicates(),
            FoldConstants(),
        ]
        fuse: list[Pass] = [
            RaiseTf1Loops(),
            InlineFunctions(),  # Calls within a TF1 loop had to stay.
            Canonicalize(),
            FuseRnns(device=self.device),
            SimplifyLayerNorms(device=self.device),
            MergeShapes(),
            FuseAttention(),
            SimplifyGelus(),
            SimplifyPrelus(),
            FoldInputNorms(),
            *([SimplifyConvs()] if is_for_cpu else []),
        ]
        # A fusion may reveal a shape or a constant that an earlier pass was missing.
        again = [each for each in simplify if each not in (*fuse, *tighten)]
        return [
            *([MoveToCpu()] if is_for_cpu else []),
            UntilStable(simplify),
            UntilStable(tighten),
            # The last two put slices and gathers between nodes that would otherwise fuse.
            UntilStable([*fuse, *tighten, *again, HoistSlices(), SkipPadding()]),
            MentionXla(),
            StoreWeights(filter_bytes=_CONSTANT_FILTER_BYTES if is_for_cpu else 0),
        ]
