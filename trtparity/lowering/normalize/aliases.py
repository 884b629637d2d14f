"""Drops each `alias`, which `x[:]` and a transpose of a vector become, only after the decompositions.

Torch-TensorRT decomposes it to `x` itself. PyTorch refuses that where it replays a written tensor's views.
"""

from __future__ import annotations

import torch

from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.decomposition_table import keep_whole

ALIAS = torch.ops.aten.alias.default

keep_whole(ALIAS)


def drop_aliases(graph: Lowering) -> None:
    for node in graph.nodes(ALIAS):
        graph.replace(node, node.args[0])
