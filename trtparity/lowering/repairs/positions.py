"""Positions along an axis, whose size may be dynamic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def positions(x: Tensor, dim: int, length: Any = None) -> Tensor:
    """0, 1, 2 and so on along `dim`, with the rank of `x`."""
    dim %= x.dim()
    steps = torch.arange(x.shape[dim] if length is None else length, device=x.device)
    return steps.reshape([-1 if axis == dim else 1 for axis in range(x.dim())])
