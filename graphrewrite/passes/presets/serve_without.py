from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphrewrite import UntilStable, UsageError
from graphrewrite.errors import suggestion
from graphrewrite.passes.presets.serve import Serve
from graphrewrite.pipeline.base import Step, passes_in


@dataclass(frozen=True, kw_only=True)
class ServeWithout(Serve):
    """`serve` without some of its passes, for a host or a batch size on which they lose.

    `tune` finds out which those are.

    Options:
        device: As for `serve`.
        passes: The names of the passes to leave out, such as ['fuse_rnns', 'store_weights'].
    """

    passes: Sequence[str] = ()

    def steps(self) -> list[Step]:
        steps = super().steps()
        names = dict.fromkeys(each.name for each in passes_in(steps))
        for name in self.passes:
            if name not in names:
                whole = Serve(device=self.device)
                raise UsageError(f"{whole} has no pass '{name}'.{suggestion(name, names)}")
        return [
            replace(step, passes=[each for each in step.passes if each.name not in self.passes])
            if isinstance(step, UntilStable)
            else step
            for step in steps
            if step.name not in self.passes
        ]
