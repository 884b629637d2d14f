"""The op that tests indices. Saved programs may hold it: only append arguments."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("trtparity::in_range", mutates_args=())
def in_range(index: Tensor, size: int, from_the_end: bool) -> Tensor:
    """Whether every index lies on an axis of `size`. With `from_the_end`, negative ones count back."""
    index = index.long()
    return ((index >= (-size if from_the_end else 0)) & (index < size)).all()


in_range.register_fake(lambda index, *_: index.new_empty((), dtype=torch.bool))

IN_RANGE = torch.ops.trtparity.in_range.default
