"""Positions along an axis, whose size may be dynamic, in PyTorch code for a rewrite to record."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.graph.sizes import is_at_most


def positions(x: Tensor, dim: int, length: Any = None) -> Tensor:
    """0, 1, 2 and so on along `dim`, with the rank of `x`."""
    dim %= x.dim()
    steps = torch.arange(x.shape[dim] if length is None else length, device=x.device)
    return steps.reshape([-1 if axis == dim else 1 for axis in range(x.dim())])


def from_the_start(index: Tensor | None, size: Any) -> Tensor | None:
    return None if index is None else index.long() + (index < 0).long() * size


def first_position(x: Tensor, dim: int, start: Any) -> Tensor:
    """A slice's start as a vector of one element, counted from the front."""
    first = torch.zeros(1, dtype=torch.int64, device=x.device) + (0 if start is None else start)
    if start is None or is_at_most(0, start):
        return first
    return (first + (first < 0).long() * x.shape[dim]).clamp(min=0)
