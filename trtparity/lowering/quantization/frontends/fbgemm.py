"""FBGEMM's MX4 ops, and those that `prepare` puts in their place."""

from __future__ import annotations

import torch
from torch import Tensor

from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import DEQUANTIZE_MX4, QUANTIZE_MX4, dequantize, mx4
from trtparity.registry import Refusal, frontend


@frontend("fbgemm.dequantize_mx")
def dequantize_mx(packed: Tensor, mx_group_size: int) -> Tensor:
    return packed.float() if mx4.is_empty(packed) else dequantize_mx4(packed, mx_group_size)


@frontend(DEQUANTIZE_MX4)
def dequantize_mx4(packed: Tensor, mx_group_size: int) -> Tensor:
    if not is_constant(packed) or not packed.numel():
        return mx4.decode(packed, mx_group_size)
    shape = mx4.unpacked_shape(packed, mx_group_size)
    groups = packed.view(torch.uint8).reshape(packed.numel() // packed.shape[-1], -1, mx_group_size // 2 + 1)
    codes = groups[..., :-1].flatten(1).contiguous()
    scales = groups[..., -1].contiguous().view(torch.float8_e8m0fnu)
    values = dequantize(codes, scales, format="fp4")
    return values if len(shape) == 2 else values.reshape(shape)


@frontend(QUANTIZE_MX4)
def quantize_mx4(x: Tensor, group: int, mode: int) -> Tensor:
    if mode == mx4.STOCHASTIC:
        raise Refusal(
            "an engine cannot reproduce FBGEMM's random numbers; use a rounding mode other than stochastic"
        )
    return mx4.encode(x, group, mode) if not is_constant(x) else QUANTIZE_MX4(x, group, mode)


@frontend("fbgemm.quantize_mx")
def quantize_mx(
    x: Tensor,
    scale_bits: int,
    elem_ebits: int,
    elem_mbits: int,
    elem_max_norm: float,
    mx_group_size: int,
    rounding_mode: int | None = None,
) -> Tensor:
    """FBGEMM packs E2M1 under E8M0 whatever the four arguments after the data say."""
    if mx4.is_empty(x):
        return x.to(torch.uint8)
    return quantize_mx4(x, mx_group_size, mx4.EVEN if rounding_mode is None else rounding_mode)
