"""FBGEMM's MX4 as ops that export. A group is its FP4 codes, two per byte, and then one E8M0 byte.

The arithmetic here uses only ops that convert, so it is both the eager kernel and the emulation.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.quant import exponents
from trtparity.quant.block_scaling import BlockScaling, padded_to_blocks
from trtparity.quant.formats import FORMATS
from trtparity.quant.ops import define, dequantize, quantize
from trtparity.quant.packing import unpack

FP4 = FORMATS["fp4"]
EVEN, STOCHASTIC = 2, 3
_RULES = {0: "fbgemm_nearest", 1: "fbgemm_floor", EVEN: "fbgemm_even", 4: "fbgemm_ceil"}
"""By FBGEMM's `RoundingMode`."""


def group_bytes(group: int) -> int:
    if group < 2 or group % 2:
        raise ValueError(f"an MX4 group cannot have {group} values; pass a positive even size such as 32")
    return group // 2 + 1


def _scale_of_one(like: Tensor) -> Tensor:
    return torch.ones([1] * like.dim(), dtype=torch.float32, device=like.device)


def is_empty(x: Tensor) -> bool:
    return isinstance(x.numel(), int) and not x.numel()


def unpacked_shape(packed: Tensor, group: int) -> list[int]:
    if packed.dtype not in (torch.uint8, torch.int8) or not packed.dim():
        raise ValueError(f"MX4 data is {packed.dim()}-d {packed.dtype}; pass uint8 or int8 with an axis")
    size, each = packed.shape[-1], group_bytes(group)
    if isinstance(size, int) and size % each:
        raise ValueError(
            f"{size} bytes are no whole number of MX4 groups: a group of {group} values has {each} bytes; "
            "pass the whole buffer, and the group size that it was packed with"
        )
    return [*packed.shape[:-1], size // each * group]


def packed_shape(x: Tensor, group: int, mode: int) -> list[int]:
    if x.dtype != torch.float32 or not x.dim():
        raise ValueError(f"FBGEMM packs float32 with an axis, not {x.dim()}-d {x.dtype}; cast it to float32")
    if mode not in (*_RULES, STOCHASTIC):
        raise ValueError(f"{mode} is no rounding mode; pass one of FBGEMM's RoundingMode, 0 to 4")
    each = group_bytes(group)
    return [*x.shape[:-1], (x.shape[-1] + group - 1) // group * each]


def decode(packed: Tensor, group: int) -> Tensor:
    shape = unpacked_shape(packed, group)
    if is_empty(packed):
        return packed.float().reshape(shape)
    groups = dequantize(packed, _scale_of_one(packed)).reshape(-1, group_bytes(group))
    if packed.dtype == torch.int8:  # the bytes are unsigned, whatever holds them
        groups = torch.where(groups < 0.0, groups + 256.0, groups)
    pairs = unpack(torch.arange(256, dtype=torch.uint8, device=packed.device)[:, None], FP4).float()
    codes = pairs.index_select(0, groups[:, :-1].reshape(-1).int()).reshape(-1, group)
    return (codes * exponents.powers(groups[:, -1:])).reshape(shape)


def encode(x: Tensor, group: int, mode: int) -> Tensor:
    shape = packed_shape(x, group, mode)
    if is_empty(x):
        return x.to(torch.uint8).reshape(shape)
    blocks = padded_to_blocks(x, group).reshape(-1, group)
    byte = exponents.exponent_bytes(blocks, exponents.RULES[_RULES[mode]], FP4)
    codes = BlockScaling(None, FP4, group, _RULES[mode]).codes_under(blocks, byte)
    magnitude = dequantize(codes, _scale_of_one(codes), format="fp4").abs()
    # An FP4 bit pattern is piecewise linear in the magnitude: the minimum of these three lines.
    nibbles = torch.minimum(torch.minimum(magnitude * 2.0, magnitude + 2.0), magnitude * 0.5 + 4.0)
    negative = (blocks < 0.0) | (blocks.reciprocal() < 0.0)  # FBGEMM keeps the sign of a zero
    nibbles = torch.where(negative, nibbles + 8.0, nibbles)
    packed = torch.cat([nibbles[:, 0::2] + nibbles[:, 1::2] * 16.0, byte], 1).reshape(shape)
    return quantize(packed, _scale_of_one(packed), format="uint8")


def _quantize(x: Tensor, group: int, mode: int) -> Tensor:
    if mode == STOCHASTIC:  # only FBGEMM draws FBGEMM's random numbers
        return torch.ops.fbgemm.quantize_mx(x, 8, 2, 3, 6.0, group, mode)
    return encode(x.detach(), group, mode)


QUANTIZE_MX4 = define(
    "quantize_mx4(Tensor x, int group, int mode) -> Tensor",
    _quantize,
    lambda x, group, mode: x.new_empty(packed_shape(x, group, mode), dtype=torch.uint8),
)
DEQUANTIZE_MX4 = define(
    "dequantize_mx4(Tensor packed, int group) -> Tensor",
    decode,
    lambda packed, group: packed.new_empty(unpacked_shape(packed, group), dtype=torch.float32),
)


def as_fbgemm(op: Any, x: Tensor, *args: int) -> Tensor:
    """FBGEMM leaves an empty tensor its shape. Our ops cannot, since one rule must give all their shapes."""
    return x.to(torch.uint8 if op is QUANTIZE_MX4 else torch.float32) if is_empty(x) else op(x, *args)
