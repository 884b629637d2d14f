"""A select between one tensor and itself. The builder removes it too, and can crash the process doing so."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Stage, rule

aten = torch.ops.aten


@rule(aten.where.self, stage=Stage.NORMALIZATION, when=lambda node: node.args[1] is node.args[2])
def copy_the_only_branch(graph: Lowering, node: Node) -> Any:
    def copied(condition: Tensor, branch: Tensor) -> Tensor:
        return branch.expand(value_of(node).shape).clone()

    return graph.emit(node, copied, *node.args[:2])
