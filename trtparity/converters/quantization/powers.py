"""A float's power of two, exactly."""

from __future__ import annotations

import math

import torch

from trtparity.converters.net import Net, Tensor


def power_below(net: Net, magnitude: Tensor, smallest: float, largest: float) -> Tensor:
    """The largest power of two up to fp32 `magnitude`, for those from `smallest` to `largest`.

    A logarithm only finds the nearest power; a table and one comparison make it exact. A chain of
    comparisons would do without the table, but the builder's time is exponential in its length.
    """
    lowest, highest = int(math.log2(smallest)), int(math.log2(largest))
    magnitude = net.clip(magnitude, smallest, 2.0**highest)
    exponent = net.unary("ROUND", net.binary("PROD", net.unary("LOG", magnitude), 1 / math.log(2)))
    index = net.binary("SUB", net.cast(exponent, torch.int32), lowest)
    index = net.binary("MAX", net.binary("MIN", index, highest - lowest), 0)  # for a NaN
    nearest = net.add("gather", net.tensor(torch.exp2(torch.arange(lowest, highest + 1.0))), index, 0)
    return net.select(net.binary("LESS", magnitude, nearest), net.binary("PROD", nearest, 0.5), nearest)
