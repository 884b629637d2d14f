"""The bounds check of indices, which TensorRT's layers do not make."""

from __future__ import annotations

from typing import Any

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.graph.nodes import value_of
from trtparity.graph.range_op import IN_RANGE
from trtparity.registry import converter


@converter(IN_RANGE)
def convert_in_range(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    net, (index, size, from_the_end) = Net(ctx, name), args
    index = net.reshape(net.tensor(index, torch.int64), [-1])
    size = net.scalar(size, torch.int64, 1) if isinstance(size, int) else net.tensor(size, torch.int64)
    size = net.reshape(size, [1])
    is_below = net.binary("LESS", index, net.binary("PROD", size, -1) if from_the_end else 0)
    is_outside = net.binary("OR", is_below, net.unary("NOT", net.binary("LESS", index, size)))
    count = value_of(net.node.args[0]).numel()
    if not isinstance(count, int) or count > 1:
        total = net.add("reduce", net.cast(is_outside, torch.float32), net.trt.ReduceOperation.SUM, 1, True)
        is_outside = net.binary("GREATER", total, 0)
    return net.reshape(net.unary("NOT", is_outside), [])
