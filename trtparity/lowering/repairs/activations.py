"""Activations of which Torch-TensorRT ignores an argument, and whose layers TensorRT defines beside 1."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of
from trtparity.registry import node_repair

aten = torch.ops.aten


@node_repair(aten.softplus.default)
def apply_the_threshold(node: Node, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Torch-TensorRT ignores a softplus's threshold, and `log(exp(x) + 1)` loses both of its tails."""
    x = x.float()
    scaled = x if beta == 1 else x * float(beta)
    smooth = scaled.relu() + (-scaled.abs()).exp().log1p()
    smooth = smooth if beta == 1 else smooth / float(beta)
    return torch.where(scaled > float(threshold), x, smooth).to(dtype_of(node))


@node_repair(aten.elu.default)
def scale_the_exponential(
    node: Node, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Tensor:
    """Torch-TensorRT ignores an ELU's scales, and `exp(x) - 1` loses its small values."""
    x = x.float()
    below = (x * float(input_scale)).expm1() * float(alpha * scale)
    return torch.where(x > 0, x * float(scale), below).to(dtype_of(node))
