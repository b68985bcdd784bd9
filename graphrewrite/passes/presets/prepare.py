from __future__ import annotations

from dataclasses import dataclass

from graphrewrite import Preset, UntilStable
from graphrewrite.passes.control_flow.fold_branches import FoldBranches
from graphrewrite.passes.control_flow.sink_into_branches import SinkIntoBranches
from graphrewrite.passes.devices.assign_const_devices import AssignConstDevices
from graphrewrite.passes.devices.fold_device_index import FoldDeviceIndex
from graphrewrite.passes.xla.form_xla_clusters import FormXlaClusters
from graphrewrite.pipeline.base import Pass, Step


@dataclass(frozen=True, kw_only=True)
class Prepare(Preset):
    """Structural clean-up that changes no value. It is the default pipeline.

    It settles branches that are known, keeps work out of the branches that do not need it,
    isolates XLA calls and places constants. The model stays trainable, and TensorFlow is not
    imported.

    Options:
        device: As for `fold_device_index`.
    """

    device: str | None = None

    def steps(self) -> list[Step]:
        # A constant that sinks into a branch can settle a conditional nested there.
        passes: list[Pass] = [
            FoldDeviceIndex(device=self.device),
            FoldBranches(),
            SinkIntoBranches(),
            FormXlaClusters(),
            AssignConstDevices(),
        ]
        return [UntilStable(passes)]
