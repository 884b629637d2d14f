"""uint8 and FP8 tensors at an engine's edge, where they may have another type than inside it."""

from __future__ import annotations

from typing import Any

import torch

from trtparity.converters.dtype_widening import wider_type
from trtparity.converters.net import Net, Tensor

FP8 = torch.float8_e4m3fn


def enter(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """An input that came in a float type, as converters expect one of `dtype`."""
    return _converted(Net(ctx, f"{ctx.current_node.name}_entering"), x, wider_type(dtype))


def leave(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """A result, in whichever type the network holds it, as an output of `dtype`."""
    net = Net(ctx, f"{ctx.current_node.name}_leaving{ctx.net.num_layers}")
    return _converted(net, net.tensor(x, torch.float32) if isinstance(x, torch.Tensor) else x, dtype)


def _converted(net: Net, x: Tensor, dtype: torch.dtype) -> Tensor:
    if net.dtype(x) == dtype or FP8 not in (net.dtype(x), dtype):
        return net.cast(x, dtype)
    if net.rank(x) == 0:
        return net.reshape(_converted(net, net.reshape(x, [1]), dtype), [])
    one = net.scalar(1.0, torch.float32, 0)  # no cast takes FP8
    if dtype == FP8:
        return net.add("quantize", net.cast(x, torch.float32), one, net.type(FP8))
    return net.cast(net.add("dequantize", x, one, net.type(torch.float32)), dtype)
