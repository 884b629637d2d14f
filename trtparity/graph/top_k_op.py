"""The op that a repair makes of a `sort` or `topk` with a dynamic count."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("trtparity::top_k", mutates_args=())
def top_k(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`topk`, under a name for which we have the converter."""
    values, indices = x.topk(count, dim, largest)
    return values.contiguous(), indices.contiguous()


@top_k.register_fake
def _(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    shape = [count if axis == dim else size for axis, size in enumerate(x.shape)]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
