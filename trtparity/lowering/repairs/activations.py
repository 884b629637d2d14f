"""Activations of which Torch-TensorRT ignores an argument."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument
from trtparity.registry import node_repair

aten = torch.ops.aten

_LINEAR_FROM = 15
"""From here on, softplus is within fp32's last bit of its input anyway."""


@node_repair(aten.softplus.default, when=lambda node: argument(node, "threshold") < _LINEAR_FROM)
def apply_the_threshold(node: Node, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Torch-TensorRT ignores the threshold of a softplus."""
    return torch.where(x.float() * beta > threshold, x, aten.softplus(x, beta))
