from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphrewrite import Context, Graph, GraphPass, Guarantee, Rules
from graphrewrite.transforms.dilated_convs import fuse_dilated_conv


@dataclass(frozen=True, kw_only=True)
class FuseDilatedConvs(GraphPass):
    """Turns SpaceToBatchND, Conv2D and BatchToSpaceND into one dilated Conv2D.

    TensorFlow spells many 1-D and 2-D dilated convolutions that way. The paddings must be known,
    as they are when the input's height and width are. A depthwise convolution stays as it is,
    since its CPU kernel has no dilations.
    """

    guarantee: ClassVar[Guarantee] = "inference"

    def run(self, graph: Graph, ctx: Context) -> None:
        Rules([fuse_dilated_conv]).run(graph, ctx)
