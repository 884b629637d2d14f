"""Tells a result that overflowed its dtype from one that is rightly infinite, such as `1 / 0` or a mask."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.verdict.compare import is_finite, precision_of, widened
from trtparity.checking.verdict.shadow import Segment


class Overflow(NamedTuple):
    node: Node
    dtype: torch.dtype
    largest: float


def find_overflow(node: Node, segment: Segment, got: Tensor) -> Overflow | None:
    precision = precision_of(got)
    if precision is None or is_finite(got) or not got.isinf().any():
        return None
    # A mask holds its type's lowest number for -inf, and is meant to saturate.
    given = {each: x for each, x in segment.given.items() if precision_of(x) and not x.is_complex()}
    masks = {each: x.masked_fill(x == torch.finfo(x.dtype).min, -torch.inf) for each, x in given.items()}
    sizes = widened(segment.exact(masks, casts=False)).abs()
    sizes = sizes.where(widened(got).isinf() & sizes.isfinite(), 0)
    largest = float(sizes.max())
    return Overflow(node, precision, largest) if largest > torch.finfo(precision).max else None
